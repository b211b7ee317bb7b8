"""The C++ client of the docs, compiled against cuda.h and run against the stand-in driver."""

import ctypes
import json
import shutil
import subprocess
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from stand_in_driver import STOP, words_at
from tiered_models import TieredModel, stand_in_resident

from sparsegate.engines import targets
from sparsegate.engines.cuda import driver, session
from sparsegate.engines.engine import Options

CLIENT = """
#include "resident.hpp"
static std::unique_ptr<sparsegate::Resident> engine;
extern "C" void client_open(const char* cubin, const std::byte* weights, int size) {
    engine.reset(new sparsegate::Resident(%s, cubin, {weights, std::size_t(size)}, %s));
}
extern "C" const char* client_run(const float* in, int inputs, float* out) {
    static std::string error;
    try { (*engine)({in, std::size_t(inputs)}, {out, 3}); return nullptr; }
    catch (const std::exception& caught) { return (error = caught.what()).c_str(); }
}
extern "C" int client_count(int tier) { return engine->tier_count(tier); }
extern "C" void client_close() { engine.reset(); }
"""


def braces(value):
    return "{" + ", ".join(map(braces, value)) + "}" if isinstance(value, list | tuple) else json.dumps(value)


def jumps(library, names):
    """C functions that jump into a loaded library. All parameters and results are integers or pointers.

    Linking by name would take whichever libmodel.so this process loaded first.
    """
    arguments = [f"a{place}" for place in range(max(map(len, driver.SIGNATURES.values())))]
    parameters = ", ".join(f"long {argument}" for argument in arguments)
    for name in names:
        function = f"((long (*)({parameters})){ctypes.cast(getattr(library, name), ctypes.c_void_p).value})"
        yield f'extern "C" long {name}({parameters}) {{ return {function}({", ".join(arguments)}); }}\n'


@pytest.mark.skipif(not (find_spec("triton") and shutil.which("g++")), reason="needs Triton's cuda.h and g++")
@pytest.mark.parametrize(
    "options", [Options(window=3), pytest.param(Options(window=3, features_first=True), marks=pytest.mark.slow)]
)
def test_the_client_serves_every_tier_and_outlives_its_kernel(monkeypatch, tmp_path, options):
    card, model, folder = stand_in_resident(monkeypatch), TieredModel(tmp_path, (1.0, 2.5), options), tmp_path / "built"
    folder.mkdir()
    targets.build("resident", model.spec, folder)
    launch, proven = json.loads((folder / "engine.json").read_text())["launch"], model.spec.tiers[0].proven_range
    fields = proven.low, proven.high, proven.center, proven.inverse_scale, proven.radius, options.features_first
    (tmp_path / "client.cpp").write_text(CLIENT % (braces([*launch.values()]), braces(fields)))
    cuda_h, later = Path(find_spec("triton").origin).parent / "backends/nvidia/include", folder / "second"
    used = [f"model_{name}" for name in ("open", "close", "run", "window", "features", "outputs", "tier_count")]
    libraries = [*jumps(driver._library(), driver.SIGNATURES), *jumps(ctypes.CDLL(str(later / "libmodel.so")), used)]
    (tmp_path / "libraries.cpp").write_text("".join(libraries))
    includes = [f"-I{path}" for path in (cuda_h, Path(__file__).parents[2] / "docs/examples", later)]
    flags = ["-std=c++20", "-Wall", "-Werror", "-shared", "-fPIC", *includes]
    subprocess.run(["g++", *flags, "client.cpp", "libraries.cpp", "-o", "client.so"], cwd=tmp_path, check=True)
    client, weights = ctypes.CDLL(str(tmp_path / "client.so")), (folder / "weights.bin").read_bytes()
    client.client_run.restype = ctypes.c_char_p

    def answer(sample):
        shared = sample.ravel().copy()  # the outputs are written over the features
        error = client.client_run(shared.ctypes, shared.size, shared.ctypes)
        return error.decode() if error else shared[:3]

    x = model.samples(40)
    with session.current():
        client.client_open((folder / "kernel.cubin").read_bytes(), weights, len(weights))
        model.assert_answers(np.array([answer(sample) for sample in x]), x)
        assert [client.client_count(tier) for tier in range(3)] == [*model.counts(x).values()]
        assert min(model.counts(x).values()) > 0
        words_at(card.last_parameters[0], 1)[0] = STOP << 32
        while card.running():
            time.sleep(0.001)
        model.assert_answers(np.array([answer(sample) for sample in x]), x)
        assert card.launches == 2
        assert "not finite" in answer(x[0] * np.nan)
        assert "overflow" in answer(np.sign(model.weights(-1)[0]) * np.float32(3e38))
        assert "sizes" in answer(x[0, :1])
        client.client_close()
    assert not card.faults
