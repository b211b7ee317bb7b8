"""The driver calls against NVIDIA's header, and what each GPU target says on a host that lacks something."""

import ctypes
import shutil
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies
from stand_in_driver import GPU, Driver

from sparsegate.engines import cuda
from sparsegate.engines.cuda import batches, driver, stamp
from sparsegate.engines.errors import BadRelease, HostLacks
from sparsegate.engines.targets import backend

TARGETS = ["resident", "semi-structured", "torch-sparse", "tensorrt"]

# Reduces each parameter to what the calling convention sees: a number's size, or a pointer to one.
SHAPES = """
#include <cuda.h>
#include <cstdio>
#include <type_traits>
template <class T> int shape() {
    if constexpr (!std::is_pointer_v<T>) return sizeof(T);
    else if constexpr (std::is_scalar_v<std::remove_pointer_t<T>>) return 100 + sizeof(std::remove_pointer_t<T>);
    else return 100;
}
template <class F> struct Of;
template <class... P> struct Of<CUresult(P...)> { static void show() { (printf("%d ", shape<P>()), ...); puts(""); } };
"""


def shape(kind) -> int:
    opaque = {ctypes.c_void_p: 100, ctypes.c_char_p: 101}
    return opaque.get(kind) or (100 + ctypes.sizeof(kind._type_) if hasattr(kind, "contents") else ctypes.sizeof(kind))


@pytest.mark.skipif(not (find_spec("triton") and shutil.which("g++")), reason="needs Triton's cuda.h and g++")
def test_signatures_and_constants_are_those_of_cuda_h(tmp_path):
    include = Path(find_spec("triton").origin).parent / "backends/nvidia/include"
    lines = [f"Of<decltype({name})>::show();" for name in driver.SIGNATURES]
    lines += [f'static_assert({name} == {value}, "{name}");' for name, value in driver.CONSTANTS.items()]
    # cuda.h renames a function by macro when it has a newer version, and a name used from ctypes misses that.
    lines += [f"\n#ifdef {name}\n#error {name} has a newer version\n#endif" for name in driver.SIGNATURES]
    (tmp_path / "check.cpp").write_text(SHAPES + "int main() {\n" + "\n".join(lines) + "\n}")
    subprocess.run(["g++", "-std=c++17", f"-I{include}", "check.cpp", "-o", "check"], cwd=tmp_path, check=True)
    found = subprocess.check_output([tmp_path / "check"], text=True).splitlines()
    assert {
        name: [int(word) for word in line.split()] for name, line in zip(driver.SIGNATURES, found, strict=True)
    } == {name: [shape(kind) for kind in kinds] for name, kinds in driver.SIGNATURES.items()}


def test_without_a_gpu_each_target_says_so_and_imports_nothing_heavy(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    code = (
        "import sys; from sparsegate.engines.targets import backend\n"
        f"for target in {TARGETS}: print(backend(target).unavailable())\n"
        "assert not {'torch', 'triton', 'tensorrt', 'polygraphy', 'numba'} & set(sys.modules)"
    )
    reasons = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert [reason.startswith("this host has no") for reason in reasons] == [True] * len(TARGETS)


@pytest.mark.parametrize("target", TARGETS)
def test_a_card_older_than_ampere_is_named(monkeypatch, target):
    Driver(monkeypatch, replace(GPU, capability=(7, 5)))
    assert "sm_75" in backend(target).unavailable()


def test_a_missing_library_is_named(monkeypatch):
    Driver(monkeypatch)
    assert cuda.lacks() is None
    with pytest.raises(HostLacks, match="no_such_library must be installed"):
        cuda.require("no_such_library")


def test_an_engine_is_refused_on_another_card_library_or_format(tmp_path):
    stamp.write(tmp_path, GPU, {"TensorRT": "10.16"}, note=1)
    assert stamp.read(tmp_path, replace(GPU, name="the same chip"), {"TensorRT": "10.16"})["note"] == 1
    with pytest.raises(HostLacks, match=r"TensorRT 10\.16, and this host has 11\.4"):
        stamp.read(tmp_path, GPU, {"TensorRT": "11.4"})
    with pytest.raises(HostLacks, match="56 multiprocessors"):
        stamp.read(tmp_path, replace(GPU, multiprocessors=56), {"TensorRT": "10.16"})
    (tmp_path / stamp.FILE).write_text('{"format_version": 3}')
    with pytest.raises(BadRelease, match="format 3"):
        stamp.read(tmp_path, GPU, {})


@settings(max_examples=50, derandomize=True, deadline=None)
@given(strategies.integers(0, 500), strategies.sets(strategies.integers(1, 90), min_size=1))
def test_pieces_cover_a_batch_once_with_the_smallest_graphs(rows, sizes):
    pieces = list(batches.pieces(rows, sorted(sizes)))
    assert [row for piece, _ in pieces for row in range(rows)[piece]] == list(range(rows))
    assert all(size == min(size for size in sizes if size >= piece.stop - piece.start) for piece, size in pieces)
