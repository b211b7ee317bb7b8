"""The library as a file: what it needs, how it is loaded, and C, C++ and Rust programs on it."""

import ctypes
import os
import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cpu_libraries import AWKWARD_NAMES, FEATURES, Built
from cpu_paths import PATHS

from sparsegate.engines import targets
from sparsegate.engines.cpu import abi, elf, isa
from sparsegate.engines.cpu.codegen import Model
from sparsegate.engines.cpu.compiler import Compiled
from sparsegate.engines.cpu.records import OpenModel
from sparsegate.engines.errors import BadRelease, HostLacks
from sparsegate.engines.lowering import lower

PROGRAMS, EXAMPLES = Path(__file__).with_name("programs"), Path(__file__).parents[2] / "docs" / "examples"
STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]


def tool(name):
    return shutil.which(name) or pytest.skip(f"needs {name}")


def program(built, compiler, source, *flags):
    path = built.folder.parent / source.stem
    library = [f"-I{built.folder}", f"-L{built.folder}", "-lmodel", f"-Wl,-rpath,{built.folder}"]
    subprocess.run([tool(compiler), *STRICT, *flags, source, *library, "-o", path], check=True)
    return path


def piped(command, array, **settings):
    done = subprocess.run(command, input=array.tobytes(), capture_output=True, timeout=300, **settings)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


@pytest.fixture(scope="module")
def mlp(tmp_path_factory):
    return Built.of(tmp_path_factory.mktemp("mlp"), "mlp", this_host_only=False)


@pytest.fixture(scope="module")
def stream(tmp_path_factory):
    return Built.of(tmp_path_factory.mktemp("stream"), "stream, features first", this_host_only=False)


@pytest.fixture(params=["mlp", "stream"])
def built(request):
    return request.getfixturevalue(request.param)


def check_guarded(built, *launcher, flags=(), **settings):
    engine, x = built.load(), built.windows(built.rows())
    outputs, layout = engine(x), ["features first"] * built.spec.options.features_first
    printed = piped(
        [*launcher, program(built, "cc", PROGRAMS / "guarded.c", "-std=c99", *flags), *layout], x, **settings
    )
    assert printed == outputs.tobytes() + built.tiers_of(x).tobytes() + engine.decide(outputs).tobytes()


def test_the_example_builds_in_a_copy_of_its_folder_and_gives_the_gated_bits(built, tmp_path):
    folder, rows = shutil.copytree(built.folder, tmp_path / "served"), built.rows()
    assert sorted(path.name for path in folder.iterdir()) == ["example.c", "libmodel.so", "model.h"]
    subprocess.run([tool("cc"), "example.c", "-L.", "-lmodel"], cwd=folder, check=True)
    settings = {"cwd": folder, "env": {"LD_LIBRARY_PATH": "."}}
    assert piped(["./a.out"], rows, **settings) == built.expected(built.windows(rows)).tobytes()
    rows[8, 2] = np.nan
    for given, words in ((rows.tobytes(), b"NaN or infinite in row 8"), (rows[:3].tobytes()[:-1], b"inside row 2")):
        done = subprocess.run(["./a.out"], input=given, capture_output=True, **settings)
        assert (done.returncode, words in done.stderr) == (1, True)


@pytest.mark.parametrize("path", [path.name for path in isa.available()])
def test_a_c_program_with_guard_pages(built, path):
    check_guarded(built, env={abi.CHOICE: path})


def test_outputs_that_are_wider_than_the_features_may_overlap_them_too(tmp_path):
    check_guarded(
        Built.of(tmp_path, "wide outputs"), flags=["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    )


@pytest.mark.parametrize("kind", ["wide outputs", pytest.param("stream", marks=pytest.mark.slow)])
def test_a_c_program_with_a_fast_tier(tmp_path, kind):
    check_guarded(Built.with_near_ties(tmp_path, kind))


def test_under_valgrind(stream):
    """Its CPU has no AVX-512, so the library must also see that for itself."""
    check_guarded(stream, tool("valgrind"), "-q", "--error-exitcode=9", "--leak-check=full")


def test_a_cpp_program_holds_two_releases_and_loses_no_count_between_threads(mlp, tmp_path):
    other, x = Built.of(tmp_path, "mlp", seed=7), mlp.rows()
    subprocess.run(
        [tool("c++"), *STRICT, "-pthread", f"-I{mlp.folder}", PROGRAMS / "two_releases.cpp", "-ldl"],
        cwd=tmp_path,
        check=True,
    )
    printed = piped([tmp_path / "a.out", mlp.folder / abi.LIBRARY, other.folder / abi.LIBRARY], x)
    assert printed == mlp.expected(x).tobytes() + other.expected(x).tobytes()


def test_the_documented_quote_loop(mlp):
    engine, rows = mlp.load(), mlp.rows()
    expected = [*engine.decide(engine(rows[:40])), 0, *engine.decide(engine(rows[41:]))]
    rows[40, 0] = np.nan
    assert list(map(float, piped([program(mlp, "c++", EXAMPLES / "quote_loop.cpp")], rows).split())) == expected
    assert len(set(expected)) > 1


def test_the_documented_timer_counts_each_answer_once(stream):
    rows = stream.rows()
    summary, _, _, *tiers = piped([program(stream, "cc", EXAMPLES / "latency.c")], rows).decode().splitlines()
    answers = len(rows) - stream.spec.options.window + 1
    assert summary.startswith(f"{answers} answers")
    assert sum(int(line.split()[-1]) for line in tiers) == answers


def test_a_rust_program(stream, tmp_path):
    subprocess.run([tool("rustc"), PROGRAMS / "stream.rs", "-L", stream.folder, "-o", tmp_path / "stream"], check=True)
    rows = stream.rows()
    printed = piped([tmp_path / "stream"], rows, env={"LD_LIBRARY_PATH": str(stream.folder)})
    assert printed == stream.load()(stream.windows(rows)).tobytes()


def test_it_needs_only_libc_and_exports_what_the_header_declares(stream):
    done = subprocess.run([tool("readelf"), "-aW", stream.folder / abi.LIBRARY], capture_output=True, text=True)
    assert done.stderr == ""
    assert re.findall(r"\(NEEDED\).*\[(.*)\]", done.stdout) == ["libc.so.6"]
    assert not re.search(r"(LOAD|GNU_STACK).* RWE ", done.stdout)
    allowed = "getenv madvise memcmp bcmp memcpy memmove memset mmap mprotect munmap pthread_self strcmp sysconf"
    assert set(re.findall(r"UND (\w+)", done.stdout)) <= set(allowed.split())
    declared = re.findall(r"^\w[\w *]*?(model_\w+)\(", (stream.folder / "model.h").read_text(), re.MULTILINE)
    assert set(re.findall(r"GLOBAL DEFAULT +\d+ (model_\w+)", done.stdout)) == set(declared)


def test_feature_names_stay_text(mlp):
    library = mlp.load().library
    assert tuple(library.text("model_feature_name", place) for place in range(len(AWKWARD_NAMES))) == AWKWARD_NAMES


def test_it_links_for_arm(stream):
    tier, options = stream.spec.tiers[0], stream.spec.options
    model = Model(lower(tier.model, options.window, options.features_first))
    assert elf.HEADER.unpack_from(Compiled([model], options, isa.BY_MACHINE["aarch64"]).link())[2] == elf.AARCH64


def test_the_environment_can_choose_a_path(mlp, monkeypatch):
    assert mlp.load().instruction_set == (os.environ.get(abi.CHOICE) or PATHS[0].name)
    monkeypatch.setenv(abi.CHOICE, "portable")
    assert mlp.load().layers()[0].kernel.startswith("portable")
    monkeypatch.setenv(abi.CHOICE, "avx1024")
    with pytest.raises(HostLacks, match=f"runs only: {', '.join(path.name for path in isa.available())}$"):
        mlp.load()


def test_the_self_test_replays_the_given_samples_on_every_tier(tmp_path):
    samples = np.float32([[0.1], [40], [np.nan]]) * np.linspace(1, 2, FEATURES, dtype="f")
    built = Built.of(tmp_path, "mlp", self_test=samples)
    path, answers = built.folder / abi.LIBRARY, built.load()(samples[:2])
    content = path.read_bytes()
    for answer in answers:
        changed = bytearray(content)
        changed[content.index(answer.tobytes())] ^= 1
        path.unlink()
        path.write_bytes(changed)
        with pytest.raises(HostLacks, match="self-test"):
            built.load()


def test_a_damaged_or_newer_library_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(abi, "VERSION", abi.VERSION + 1)
    built = Built.of(tmp_path, "mlp")
    monkeypatch.undo()
    with pytest.raises(BadRelease, match=f"has ABI {abi.VERSION + 1}.*upgrade"):
        built.load()
    (built.folder / abi.LIBRARY).unlink()
    (built.folder / abi.LIBRARY).write_bytes(b"not a library")
    with pytest.raises(HostLacks, match="cannot be loaded"):
        built.load()


def test_a_path_that_is_built_again_gives_the_new_library_and_unused_ones_are_unloaded(tmp_path):
    first = Built.of(tmp_path, "mlp")
    old, x = first.load(), first.rows()
    expected = first.expected(x)
    second = Built.of(tmp_path, "mlp", seed=7)
    np.testing.assert_array_equal(second.load()(x), second.expected(x))
    np.testing.assert_array_equal(old(x), expected)
    assert str(tmp_path) in Path("/proc/self/maps").read_text()
    del old
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_the_same_spec_gives_the_same_file(mlp, tmp_path):
    targets.build("cpu", mlp.spec, tmp_path)
    assert (tmp_path / abi.LIBRARY).read_bytes() == (mlp.folder / abi.LIBRARY).read_bytes()


FORK = """
import os, signal, sys, ctypes, numpy as np
from pathlib import Path
from sparsegate.engines.cpu.engine import CpuEngine
from sparsegate.engines.cpu.library import Library
from sparsegate.engines.engine import Options
import sparsegate.engines.release

engine, x = CpuEngine(Library(Path(sys.argv[1])), Options()), np.ones((1, 20), np.float32)
expected = engine(x)
assert not {"torch", "pandas", "onnx", "onnxruntime", "numba", "llvmlite"} & set(sys.modules)
slots, count, size = (ctypes.c_int64.from_address(engine.model.address + 8 * int(n)).value for n in sys.argv[2:])
for slot in range(count):  # as if other threads held them all
    ctypes.c_int64.from_address(slots + slot * size).value = 1
if not os.fork():
    signal.alarm(20)
    os._exit(int((engine(x) != expected).any()))
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_serving_imports_no_compiler_and_a_fork_inherits_no_held_slot(mlp):
    fields = [
        str((OpenModel.POINTERS + OpenModel.INTEGERS).index(name)) for name in ("slots", "slot_count", "slot_bytes")
    ]
    subprocess.run([sys.executable, "-c", FORK, mlp.folder / abi.LIBRARY, *fields], check=True)


def test_the_weights_ask_for_huge_pages(mlp):
    if not Path("/sys/kernel/mm/transparent_hugepage").exists():
        pytest.skip("this kernel has no huge pages")
    engine = mlp.load()
    (weights,) = struct.unpack("q", ctypes.string_at(engine.model.address + 8 * OpenModel.POINTERS.index("weights"), 8))
    flags = re.search(rf"^{weights:x}-(?:.*\n)*?VmFlags:(.*)", Path("/proc/self/smaps").read_text(), re.MULTILINE)
    assert weights % (2 << 20) == 0
    assert {"hg", "wr"} & set(flags[1].split()) == {"hg"}
