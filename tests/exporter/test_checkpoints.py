import argparse
import collections
import copy
import os
import pickle
import random
import tracemalloc
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import spellings
import torch
import zoo
from torch.nn.utils import prune

from sparsegate.exporter.errors import TooLarge
from sparsegate.exporter.models import budget
from sparsegate.exporter.models.checkpoint import read_weights
from sparsegate.exporter.models.load import load_model
from sparsegate.exporter.models.settings import ModelSettings
from sparsegate.parity.errors import BadInput

FAMILY = zoo.FAMILIES["mlp"]
X = torch.from_numpy(FAMILY.inputs(9))


class Options(dict):
    """Like EasyDict, or Lightning's AttributeDict."""


class Holder:
    def __init__(self, model):
        self.model = model


def load(path, **settings):
    return load_model(path, ModelSettings(**{"class": "zoo:mlp", "input_shape": (16,), **settings}), path.parent)


def prefixed(prefix, model):
    return {prefix + name: tensor for name, tensor in model.state_dict().items()}


def training_dict(model):
    optimizer = torch.optim.Adam(model.parameters(), lr=0)
    model(X).sum().backward()
    optimizer.step()
    return {
        "model_state_dict": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "best": np.float64(0.5),
        "mean": torch.zeros(16),
        "history": collections.deque([np.arange(3)]),
        "args": argparse.Namespace(path=Path("data"), options=Options(a=1), counts=collections.defaultdict(list, a=[])),
    }


def scripted(model, path):
    with warnings.catch_warnings(action="ignore"):
        torch.jit.trace(model, X).save(path)


def bundled(model, path):
    """As stable-baselines3 saves a policy."""
    members = {"optimizer.pth": training_dict(model)["optimizer"], "policy.pth": model.state_dict()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as bundle:
        bundle.writestr("data", "{}")
        for name, saved in members.items():
            with bundle.open(name, "w") as member:
                torch.save(saved, member)
        with bundle.open("statistics.npz", "w") as member:
            np.savez(member, mean=np.zeros(3))


SAVERS = {
    "in a zip": bundled,
    "averaged": lambda model, path: torch.save(torch.optim.swa_utils.AveragedModel(model).state_dict(), path),
    "bare": lambda model, path: torch.save(model.state_dict(), path),
    "training": lambda model, path: torch.save(training_dict(model), path),
    "protocol 5": lambda model, path: torch.save(training_dict(model), path, pickle_protocol=5),
    "before zip": lambda model, path: torch.save(training_dict(model), path, _use_new_zipfile_serialization=False),
    "lightning": lambda model, path: torch.save(
        {"state_dict": prefixed("model.", model) | {"loss_fn.weight": torch.ones(3)}, "epoch": 3}, path
    ),
    "parallel": lambda model, path: torch.save(prefixed("module.", model), path),
    "compiled": lambda model, path: torch.save(prefixed("net._orig_mod.module.", model), path),
    "in a tuple": lambda model, path: torch.save((3, model.state_dict()), path),
    "safetensors": lambda model, path: safetensors.torch.save_file(model.state_dict(), path),
    "whole module": torch.save,
    "whole module before zip": lambda model, path: torch.save(model, path, _use_new_zipfile_serialization=False),
    "pickle.dump of an owner": lambda model, path: path.write_bytes(pickle.dumps(Holder(model))),
    "torchscript": scripted,
    "torch.export": lambda model, path: torch.export.save(torch.export.export(model, (X,)), path),
}


@pytest.mark.parametrize("kind", SAVERS)
def test_each_kind_of_file_gives_the_saved_model(kind, tmp_path):
    model, path = FAMILY.make(seed=5), tmp_path / "ckpt.pt2"
    SAVERS[kind](model, path)
    assert torch.equal(load(path)(X), model(X))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions_become_float32(dtype, tmp_path):
    model = FAMILY.make().to(dtype)
    torch.save(model.state_dict(), tmp_path / "ckpt.pt")
    assert torch.equal(load(tmp_path / "ckpt.pt")(X), model.float()(X))


def test_views_of_one_storage_keep_their_offsets_and_strides(tmp_path):
    base = torch.arange(24.0).view(4, 6)
    views = {"weight": base.T, "bias": base[2, 1::2], "empty": base[:0], "scalar": base[1, 1]}
    torch.save(views, tmp_path / "ckpt.pt")
    torch.testing.assert_close(read_weights(tmp_path / "ckpt.pt"), views, atol=0, rtol=0)


def test_masks_left_by_torchs_pruning_are_applied(tmp_path):
    model = FAMILY.make()
    prune.l1_unstructured(model[4], "weight", 0.5)
    torch.save(model.state_dict(), tmp_path / "ckpt.pt")
    assert torch.equal(load(tmp_path / "ckpt.pt")(X), model(X))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("saved_with", [torch.nn.utils.weight_norm, torch.nn.utils.parametrizations.weight_norm])
def test_weight_norm_in_either_spelling_becomes_a_plain_weight(saved_with, tmp_path):
    model, x = spellings.TemporalBlock(saved_with), torch.randn(4, *spellings.SHAPE)
    torch.save(model.state_dict(), tmp_path / "ckpt.pt")
    settings = {"class": "spellings:TemporalBlock", "input_shape": spellings.SHAPE}
    loaded = load(tmp_path / "ckpt.pt", args={"weight_norm": saved_with}, **settings)
    assert "conv.weight" in loaded.state_dict()
    torch.testing.assert_close(loaded(x), model(x))


class Payload:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("options", [{}, {"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}])
@pytest.mark.parametrize("through", ["exec", "os", "pickle"])
def test_a_planted_payload_runs_nothing(through, options, tmp_path):
    marker, model = tmp_path / "marker", FAMILY.make()
    payload = {
        "exec": Payload(exec, (f"open({str(marker)!r}, 'w').close()",)),
        "os": Payload(os.mkdir, (str(marker),)),
        "pickle": Payload(pickle.loads, (pickle.dumps(Payload(os.mkdir, (str(marker),))),)),
    }[through]
    torch.save({"state_dict": model.state_dict(), "extra": payload}, tmp_path / "ckpt.pt", **options)
    assert torch.equal(load(tmp_path / "ckpt.pt")(X), model(X))
    assert not marker.exists()
    torch.load(tmp_path / "ckpt.pt", weights_only=False)
    assert marker.exists(), "the payload is a real one"


@pytest.mark.parametrize("kind", ["training", "before zip", "in a zip", "safetensors", "torch.export"])
def test_a_truncated_file_is_named(kind, tmp_path):
    path = tmp_path / "ckpt.pt2"
    SAVERS[kind](FAMILY.make(), path)
    data = path.read_bytes()
    for length in (0, 5, len(data) // 3, len(data) - 30):
        path.write_bytes(data[:length])
        with pytest.raises(BadInput, match=r"ckpt\.pt2.*(truncated|cannot be read)"):
            load(path)


def test_a_changed_byte_is_refused_or_changes_nothing(tmp_path):
    model, path, chance = FAMILY.make(), tmp_path / "ckpt.pt", random.Random(0)
    torch.save(model.state_dict(), path)
    data, refused = path.read_bytes(), 0
    for place in chance.sample(range(len(data)), 40):
        path.write_bytes(data[:place] + bytes([data[place] ^ 0x10]) + data[place + 1 :])
        try:
            assert torch.equal(load(path)(X), model(X))
        except BadInput:
            refused += 1
    assert refused > 20


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("4.bias"), r"missing from the file: '4\.bias'"),
        (lambda state: state.update({"13.weight": torch.ones(2)}), r"not in the model: '13\.weight'"),
        (lambda state: state.update({"0.weight": torch.ones(32, 9)}), r"'0\.weight' is \(32, 9\) .* \(32, 16\)"),
        (lambda state: state["8.weight"][2, 5].fill_(torch.nan), r"'8\.weight'\[2, 5\] is nan"),
        (lambda state: state["1.running_var"][3].fill_(-1), r"'1\.running_var'\[3\] is -1"),
        (lambda state: state.update({"0.weight": state["0.weight"].to_sparse()}), r"'0\.weight' .* sparse"),
        (lambda state: state.clear(), "no named tensors"),
    ],
)
def test_weights_that_do_not_fit_are_named(change, message, tmp_path):
    state = FAMILY.make().state_dict()
    change(state)
    torch.save(state, tmp_path / "ckpt.pt")
    with pytest.raises(BadInput, match=rf"ckpt\.pt.*{message}"):
        load(tmp_path / "ckpt.pt")


@pytest.mark.parametrize(
    ("layout", "key"),
    [
        (lambda model, ema: {"model": model.state_dict(), "ema": ema.state_dict()}, "ema"),
        (lambda model, ema: {"state_dict": prefixed("model.", model) | prefixed("ema.", ema)}, "state_dict:ema."),
        (lambda _, ema: {"state_dict": prefixed("body.", ema) | {"head.weight": X}}, "state_dict:body."),
    ],
)
def test_a_choice_of_weights_is_left_to_the_user(layout, key, tmp_path):
    ema, path = FAMILY.make(seed=1), tmp_path / "ckpt.pt"
    torch.save(layout(FAMILY.make(), ema), path)
    with pytest.raises(BadInput, match=rf"ckpt\.pt.*'{key}'"):
        load(path)
    with pytest.raises(BadInput, match="key = 'nope'"):
        load(path, key="nope")
    assert torch.equal(load(path, key=key)(X), ema(X))


def test_the_class_may_import_its_neighbours(tmp_path):
    (tmp_path / "head_sizes.py").write_text("OUTPUTS = 3")
    (tmp_path / "net.py").write_text(
        "import torch, head_sizes\ndef Net(inputs):\n    return torch.nn.Linear(inputs, head_sizes.OUTPUTS)"
    )
    model, path = torch.nn.Linear(16, 3), tmp_path / "ckpt.pt"
    torch.save(model.state_dict(), path)
    assert torch.equal(load(path, args={"inputs": 16}, **{"class": "net.py:Net"})(X), model(X))
    with pytest.raises(BadInput, match=r"args = \{'inputs': 'a'\}.*net\.py, line 3"):
        load(path, args={"inputs": "a"}, **{"class": "net.py:Net"})
    with pytest.raises(BadInput, match="Name their class"):
        load(path, **{"class": None})


def test_the_configs_folder_is_the_root_for_imports(tmp_path):
    package = tmp_path / "own_networks"
    package.mkdir()
    (package / "sizes.py").write_text("OUTPUTS = 3")
    (package / "base.py").write_text("from torch.nn import Linear\nfrom .sizes import OUTPUTS")
    (package / "top.py").write_text(
        "from own_networks.base import Linear\nfrom . import sizes\ndef Net():\n    return Linear(16, sizes.OUTPUTS)"
    )
    model, path = torch.nn.Linear(16, 3), tmp_path / "ckpt.pt"
    torch.save(model.state_dict(), path)
    for spec in ("own_networks/top.py:Net", "own_networks.top:Net"):
        assert torch.equal(load(path, **{"class": spec})(X), model(X))


def configured(config):
    config.outputs = config["heads"][0].outputs
    model = torch.nn.Linear(config.sizes.inputs, config.outputs, getattr(config, "bias", True))
    model.config = config
    return model


def test_a_table_of_arguments_is_read_by_attribute_or_by_key(tmp_path):
    model, path, settings = torch.nn.Linear(16, 3), tmp_path / "ckpt.pt", {"class": f"{__name__}:configured"}
    torch.save(model.state_dict(), path)
    loaded = load(path, args={"config": {"sizes": {"inputs": 16}, "heads": [{"outputs": 3}]}}, **settings)
    assert torch.equal(loaded(X), model(X))
    assert copy.deepcopy(loaded).config.sizes.inputs == 16
    with pytest.raises(BadInput, match="has no key 'sizes'"):
        load(path, args={"config": {"heads": [{"outputs": 3}]}}, **settings)


def tied():
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Tanh(), torch.nn.Linear(16, 16))
    model[2].weight = model[0].weight
    return model


def test_a_tied_weight_needs_one_of_its_names_and_one_value(tmp_path):
    model, path, settings = tied(), tmp_path / "ckpt.pt", {"class": f"{__name__}:tied"}
    safetensors.torch.save_model(model, path)
    assert torch.equal(load(path, **settings)(X), model(X))
    torch.save(model.state_dict() | {"2.weight": torch.eye(16)}, path)
    with pytest.raises(BadInput, match=r"tied in the model, but not in the file: '[02]\.weight'"):
        load(path, **settings)


def deflated(path, change=lambda name, data: [data]):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, data in members.items():
            with archive.open(name, "w") as member:
                for part in change(name, data):
                    member.write(part)


@pytest.mark.parametrize(
    ("kind", "member"),
    [("bare", "/data/0"), ("bare", "/data.pkl"), ("in a zip", "policy.pth"), ("torch.export", "/weight_0")],
)
def test_a_zip_that_expands_too_far_is_refused_before_it_is_read(kind, member, tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "FLOOR", 2**20)
    model, path = FAMILY.make(), tmp_path / "ckpt.pt2"
    SAVERS[kind](model, path)
    deflated(path)
    assert torch.equal(load(path)(X), model(X))
    deflated(path, lambda name, data: [data, *[bytes(2**20)] * 24 * name.endswith(member)])
    tracemalloc.start()
    try:
        with pytest.raises(TooLarge, match=r"ckpt\.pt2 has .* bytes and would expand"):
            load(path)
        assert tracemalloc.get_traced_memory()[1] < 4 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("zipped", [True, False])
def test_tensors_that_expand_too_far_are_refused(zipped, tmp_path):
    path, row = tmp_path / "ckpt.pt", torch.arange(2.0**16)
    for state in ({"weight": row[:1].expand(2**20, 2**20)}, {f"weight{number}": row[:] for number in range(1000)}):
        torch.save(state, path, _use_new_zipfile_serialization=zipped)
        with pytest.raises(TooLarge, match="64 MiB plus 32 times its size"):
            read_weights(path)
    torch.save({"weight": row.expand(4, -1)}, path, _use_new_zipfile_serialization=zipped)
    assert torch.equal(read_weights(path)["weight"], row.expand(4, -1))


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("deeplob_lobster.pt", "model_state_dict"),
        ("qlib_lstm.pkl", None),
    ],
)
def test_public_state_dicts_match_torchs_own_reader(name, place, shared):
    expected = torch.load(shared / "checkpoints" / name, map_location="cpu", weights_only=True)
    expected = expected[place] if place else expected
    torch.testing.assert_close(read_weights(shared / "checkpoints" / name), dict(expected), atol=0, rtol=0)


def public_deeplob(branch="inception", head="classifier"):
    """The published architecture, whose copies name their layers differently."""
    unit, layers = zoo.convolution, {}
    for stage, (inputs, width, stride) in enumerate([(1, 2, 2), (32, 2, 2), (32, 10, 1)], start=1):
        activation = torch.nn.Tanh if stage == 2 else torch.nn.LeakyReLU
        first = unit(inputs, 32, (1, width), activation, stride=(1, stride))
        layers[f"conv{stage}"] = [*first, *unit(32, 32, (4, 1), activation), *unit(32, 32, (4, 1), activation)]
    for index, time in ((1, 3), (2, 5)):
        layers[f"{branch}{index}"] = [*unit(32, 64, 1), *unit(64, 64, (time, 1), padding="same")]
    layers[f"{branch}3"] = [torch.nn.MaxPool2d((3, 1), 1, (1, 0)), *unit(32, 64, 1)]

    def forward(self, x):
        x = self.conv3(self.conv2(self.conv1(x)))
        x = torch.cat([getattr(self, f"{branch}{index}")(x) for index in (1, 2, 3)], dim=1)
        return getattr(self, head)(self.lstm(x.squeeze(3).transpose(1, 2))[0][:, -1])

    ends = {"lstm": torch.nn.LSTM(192, 64, batch_first=True), head: torch.nn.Linear(64, 3)}
    return spellings.Forward(forward, **{name: torch.nn.Sequential(*parts) for name, parts in layers.items()}, **ends)


@pytest.mark.parametrize(
    ("name", "make", "args", "shape", "outputs"),
    [
        ("deeplob_lobster.pt", f"{__name__}:public_deeplob", {}, (1, 100, 40), 3),
        ("deeplob_whole_module", f"{__name__}:public_deeplob", {"branch": "inp", "head": "fc1"}, (1, 100, 40), 3),
        ("deeplob_lightning.ckpt", f"{__name__}:public_deeplob", {"branch": "inp", "head": "fc1"}, (1, 100, 40), 3),
        ("qlib_lstm.pkl", "spellings:FlatLSTM", {}, (360,), 1),
    ],
)
def test_public_checkpoints_load_strictly(name, make, args, shape, outputs, shared):
    model = load(shared / "checkpoints" / name, args=args, input_shape=shape, **{"class": make})
    result = model(torch.randn(1, *shape))
    assert result.shape == (1, outputs)
    assert result.isfinite().all()
