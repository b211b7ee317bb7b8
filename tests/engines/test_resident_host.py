"""The resident engine's host side, against a thread that plays the device. This is not evidence about any GPU."""

import gc
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from gpu_chains import chain, features
from stand_in_driver import GPU, Driver, PlayedKernel

from sparsegate.engines import reference
from sparsegate.engines.cuda import card
from sparsegate.engines.engine import Options
from sparsegate.engines.errors import BadFeatures, HostLacks
from sparsegate.engines.gpu import resident
from sparsegate.engines.gpu.resident import mailbox
from sparsegate.engines.gpu.resident.plan import candidates

X = features(12, 6)


@pytest.fixture
def driver(monkeypatch):
    driver = Driver(monkeypatch)
    yield driver
    assert not driver.faults


@pytest.fixture
def open_engine(driver, tmp_path):
    opened = []

    def make(input_shape=None):
        layers = chain(tmp_path, [6, 8, 3], seed=len(opened))
        device, folder = PlayedKernel(layers), tmp_path / str(len(opened))
        engine = driver.load(folder, layers, candidates(layers, 4)[0], device, input_shape)
        engine.launcher.timeout = 30
        expected = np.concatenate([reference.run_chain(layers, row[None]) for row in X])
        opened.append(SimpleNamespace(engine=engine, device=device, expected=expected, folder=folder))
        return opened[-1]

    yield make
    for served in opened:
        served.device.awake.set()
        if served.engine:
            served.engine.launcher.timeout = 30
            served.engine.close()


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def test_rows_and_batches_get_their_own_answers_from_one_launch(driver, open_engine):
    served = open_engine()
    assert np.array_equal(served.engine(X), served.expected)
    assert np.array_equal(np.concatenate([served.engine(row[None]) for row in X]), served.expected)
    assert np.array_equal(served.engine(X[::2].astype(np.float64).tolist()), served.expected[::2])
    assert served.engine(X[:0]).shape == (0, 3)
    assert driver.launches == 1


def test_a_window_is_flattened_and_out_is_filled(open_engine):
    served, out = open_engine(input_shape=(2, 3)), np.empty((12, 3), np.float32)
    for _ in range(2):
        assert served.engine(X.reshape(12, 2, 3), out) is out
        assert np.array_equal(out, served.expected)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_bad_features_never_reach_the_device(open_engine, bad):
    served, x = open_engine(), X.copy()
    served.engine(X[:1])
    x[7, 2] = bad
    with pytest.raises(BadFeatures, match=r"features\[7, 2\]"):
        served.engine(x)
    with pytest.raises(BadFeatures, match="shape"):
        served.engine(X[:, :5])
    assert served.device.requests == [1]


def test_a_late_answer_is_never_taken_for_the_next_request(open_engine):
    served = open_engine()
    served.engine(X[:1])
    served.device.awake.clear()
    served.engine.launcher.timeout = 0.05
    with pytest.raises(TimeoutError, match="no answer"):
        served.engine(X[1:2])
    with pytest.raises(TimeoutError):
        served.engine(X[1:2])
    served.engine.launcher.timeout = 30
    served.device.awake.set()
    assert np.array_equal(served.engine(X[2:3]), served.expected[2:3])


def test_ctrl_c_stops_the_kernel_and_leaves_the_engine_usable(driver, open_engine):
    served = open_engine()
    served.engine(X[:1])
    served.device.awake.clear()

    def interrupt():
        until(lambda: len(served.device.requests) == 2)
        os.kill(os.getpid(), signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        served.engine(X[1:2])
    signal.signal(signal.SIGINT, previous)
    served.device.awake.set()
    assert np.array_equal(served.engine(X[2:3]), served.expected[2:3])
    assert driver.launches == 2


def test_an_idle_kernel_leaves_and_comes_back(driver, open_engine):
    served = open_engine()
    served.engine.launcher.idle_polls = 50
    served.engine(X[:1])
    until(lambda: not driver.running())
    assert np.array_equal(served.engine(X), served.expected)


def test_request_numbers_start_again_before_they_wrap(monkeypatch, driver, open_engine):
    monkeypatch.setattr(mailbox, "LAST_REQUEST", 5)
    served = open_engine()
    assert np.array_equal(served.engine(X), served.expected)
    assert served.device.requests == [1, 2, 3, 4, 5, 1, 2, 3, 4, 5, 1, 2]


def test_threads_and_engines_take_turns(open_engine):
    both = [open_engine(), open_engine()]

    def ask(turn):
        served, rows = both[turn % 2], slice(turn % 11, turn % 11 + 1 + turn % 3)
        return np.array_equal(served.engine(X[rows]), served.expected[rows])

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(ask, range(40)))


def test_the_kernel_steps_aside_for_other_cuda_work(driver, open_engine):
    served = open_engine()
    served.engine(X[:1])
    with card.exclusive():
        assert not driver.running()
    assert np.array_equal(served.engine(X), served.expected)


def test_closing_stops_the_kernel_and_frees_everything(driver, open_engine):
    engine = open_engine().engine
    engine(X[:1])
    engine.close()
    engine.close()
    assert not driver.running()
    assert not driver.live
    with pytest.raises(ValueError, match="closed"):
        engine(X[:1])


def test_dropping_an_engine_closes_it(driver, open_engine):
    served = open_engine()
    served.engine(X[:1])
    served.engine = None
    gc.collect()
    assert not driver.running()
    assert not driver.live


def test_memory_is_not_freed_under_a_kernel_that_will_not_stop(driver, open_engine):
    served = open_engine()
    served.engine(X[:1])
    served.device.awake.clear()
    served.engine.launcher.timeout = 0.2
    with pytest.raises(TimeoutError):
        served.engine(X[:1])
    held = len(driver.live)
    with pytest.raises(TimeoutError, match="did not stop"):
        served.engine.close()
    assert len(driver.live) == held


def test_a_device_fault_is_reported(driver, open_engine):
    served = open_engine()
    served.engine.launcher.idle_polls = 50
    served.engine(X[:1])
    until(lambda: not driver.running())
    driver.crashed = True
    with pytest.raises(HostLacks, match="cuStreamQuery failed"):
        served.engine(X[:1])
    driver.crashed = False


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_cannot_use_its_parents_mailbox(open_engine):
    served = open_engine()
    served.engine(X[:1])
    if not (child := os.fork()):
        try:
            served.engine(X[:1])
        except ValueError as error:
            os._exit(0 if "forked" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert np.array_equal(served.engine(X), served.expected)


def test_another_card_refuses_the_kernel(driver, open_engine):
    folder = open_engine().folder
    driver.gpu = replace(GPU, capability=(8, 6))
    with pytest.raises(HostLacks, match=r"built for .*sm_80.* this host has .*sm_86"):
        resident.load(folder / "unused.onnx", folder, Options())
