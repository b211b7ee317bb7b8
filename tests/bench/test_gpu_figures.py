"""The parts of the GPU benchmark that need no GPU."""

import itertools

import numpy as np
import pytest
import torch
import typer
from gpu_chains import chain, features

from sparsegate.bench import gpu
from sparsegate.bench.peers.cuda_graphs import CublasChain
from sparsegate.engines import cuda, reference


class Right:
    outputs = 3

    def __call__(self, x):
        return x[:, :3] + x[:, 3:6]


def test_stale_torn_and_missing_answers_are_counted():
    right, real, answers, calls = Right(), features(50, 6), [np.zeros((1, 3), np.float32)], itertools.count()

    def faulty(x):
        answers.append(right(x))
        call, answer = next(calls), answers[-1].copy()
        faults = {10: answers[-2], 20: answer * [1, 1, 1.001], 30: answer * np.nan}
        return faults.get(call, answer)

    assert gpu.wrong_answers(right, right, real, 500) == 0
    assert gpu.wrong_answers(faulty, right, real, 500) == 3
    assert gpu.wrong_answers(lambda x: -right(x), right, real, 500) > 490
    assert len({answer.tobytes() for answer in answers[1:]}) == 500


def test_every_request_stays_in_the_range_of_the_real_samples():
    real = np.abs(features(50, 6))

    def refuses_the_rest(x):
        assert ((x >= real.min(0)) & (x <= real.max(0))).all()
        return Right()(x)

    assert gpu.wrong_answers(refuses_the_rest, Right(), real, 500) == 0


@pytest.mark.parametrize("activation", ["relu", "sigmoid"])
def test_the_cublas_peer_computes_the_model(tmp_path, activation):
    layers, x = chain(tmp_path, [10, 21, 12, 3], int8=[0, 1, 0], activation=activation, last="softmax"), features(9, 10)
    np.testing.assert_allclose(CublasChain(layers)(torch.tensor(x)), reference.run_chain(layers, x), atol=0.02)


def test_without_a_gpu_nothing_is_measured(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(cuda, "_probe", lambda: "this host has no NVIDIA GPU")
    with pytest.raises(typer.Exit) as stop:
        gpu.main(tmp_path / "ckpt.pt", out=tmp_path / "out")
    assert stop.value.exit_code == 3
    assert "no NVIDIA GPU" in capsys.readouterr().err
