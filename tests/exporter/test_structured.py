import copy
import subprocess
import sys
from pathlib import Path

import pytest
import spellings
import torch
import zoo
from spellings import Forward
from torch import nn

from sparsegate.exporter.compress.structured import kept_units, prunable, prune_structured
from sparsegate.exporter.compress.structured.follow import find_structure
from sparsegate.exporter.compress.structured.rebuild import masked, rebuilt
from sparsegate.exporter.compress.structured.selection import InputMoments, select
from sparsegate.exporter.compress.structured.units import Group
from sparsegate.exporter.export.folding import fold_batch_norms
from sparsegate.exporter.models.attention import explicit_attention
from sparsegate.exporter.models.outputs import standardise
from sparsegate.exporter.models.stored import load_compressed, save_compressed
from sparsegate.parity.errors import BadInput

FAMILIES = {name: family for name, family in zoo.FAMILIES.items() if name != "tabl"}
FAMILIES |= {name: zoo.Family(make, spellings.SHAPE) for name, make in spellings.SPELLINGS.items()}


def made(name, count=256):
    return FAMILIES[name].make(), torch.from_numpy(FAMILIES[name].inputs(count))


def random_choice(model, x, seed=0):
    structure, generator = find_structure(model, x), torch.Generator().manual_seed(seed)
    groups = [group for group in structure.groups if group.layers[0] in prunable(model, x).widths]
    kept = [(group, torch.randperm(len(group.ids), generator=generator)[: len(group.ids) // 2]) for group in groups]
    return structure, structure.keeping(kept)


def error(model, dense, x):
    return float((model(x) - dense(x)).square().mean().detach())


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("mlp", ["0", "4", "8"]),
        ("mlp_residual", ["stem", "blocks.0.0", "blocks.0.3", "blocks.1.0", "blocks.1.3"]),
        ("conv1d", ["0", "3", "7"]),
    ],
)
def test_the_rebuild_equals_zeroing_rows_by_hand(name, rows):
    model, x = made(name, 32)
    structure, keep = random_choice(model, x)
    by_hand, dropped = copy.deepcopy(model), copy.deepcopy(model)
    assert sorted(slot.layer for slot in structure.writers if not keep[slot.ids].all()) == sorted(rows)
    for slot in structure.writers:
        by_hand.get_submodule(slot.layer).weight.data[~keep[slot.ids]] = 0
    for slot in structure.readers:
        dropped.get_submodule(slot.layer).weight.data[:, ~keep[slot.ids]] = 0
    small = rebuilt(masked(model, structure, keep, x[:4]), structure, keep, x[:4])
    torch.testing.assert_close(small(x), by_hand(x), atol=1e-5, rtol=0)
    assert error(dropped, by_hand, x) > 1e-4, "the masked units' constants matter"


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_halves_exactly_and_beats_a_random_choice(name):
    dense, x = made(name)
    before, fresh = copy.deepcopy(dense.state_dict()), torch.from_numpy(FAMILIES[name].inputs(128, seed=1))
    model = explicit_attention(dense)
    structure, keep = random_choice(model, x)
    reference = masked(model, structure, keep, x[:4])
    at_random = rebuilt(reference, structure, keep, x[:4])
    torch.testing.assert_close(at_random(fresh), reference(fresh), atol=1e-5, rtol=0)

    small = prune_structured(dense, 0.5, x)
    assert prunable(small, x).widths == {layer: width // 2 for layer, width in prunable(dense, x).widths.items()}
    assert error(small, dense, fresh) < 0.7 * error(at_random, dense, fresh)
    assert type(small) is type(dense)
    torch.testing.assert_close(dense.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("name", "widths"),
    [
        ("deeplob", dict.fromkeys(["conv1.0", "conv1.3", "conv2.0", "inp1.0", "inp1.3", "inp2.1"], 16)),
        ("transformer", {"encoder.layers.0.self_attn.in_proj": 4, "encoder.layers.0.linear1": 32}),
        ("handmade_attention", {"q": 4, "k": 4, "v": 4}),
        ("bidirectional_gru", {"rnn": 8}),
        ("temporal_block", {"conv": 8, "second": 8, "skip": 8}),
    ],
)
def test_what_can_be_pruned(name, widths):
    assert prunable(*made(name, 8)).widths == widths


def test_duplicate_dead_and_unused_units_go_at_no_cost():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3, bias=False)), torch.randn(1024, 8)
    with torch.no_grad():
        model[0].weight[8:12], model[0].bias[8:12] = 5 * model[0].weight[:4], 5 * model[0].bias[:4]
        model[0].bias[12] = -100
        model[0].weight[13], model[0].bias[13] = 0, 3
        model[2].weight[:, 14:] = 0
    fresh = torch.randn(256, 8)
    assert error(prune_structured(model, 0.5, x), model, fresh) < 0.01 * float(model(fresh).var(dim=0).mean().detach())


@pytest.mark.parametrize("size", [1, 3])
def test_selection_matches_greedy_search_by_brute_force(size):
    torch.manual_seed(size)
    units = 12
    mix, slopes = torch.randn(2, units * size, 200, dtype=torch.float64)
    mix[1:] += 0.5 * mix[:-1].clone()
    covariance, sensitivity = mix @ mix.T / 200, slopes[:, :20] @ slopes[:, :20].T
    ids = torch.arange(1, units + 1).repeat(size)

    def loss(kept):
        own = torch.isin(ids, torch.tensor(kept) + 1)
        explained = covariance[:, own] @ torch.linalg.solve(covariance[own][:, own], covariance[own])
        return float((sensitivity * (covariance - explained)).sum())

    kept = list(range(units))
    while len(kept) > 5:
        kept = min(([unit for unit in kept if unit != gone] for gone in kept), key=loss)
    assert select(Group([], ids.unique()), 5, [InputMoments(ids, covariance, sensitivity)]).tolist() == kept


def test_a_wide_flattened_map_is_fitted_by_channel():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(2, 8, 1), nn.Flatten(), nn.Linear(8 * 300, 3))
    x = torch.randn(64, 2, 300)
    small = prune_structured(model, 0.5, x)
    assert small[2].in_features == 4 * 300
    assert error(small, model, x) < 1e-3 * float(model(x).var().detach())  # two inputs make eight channels redundant


@pytest.mark.parametrize(
    ("units", "fraction", "kept"),
    [(2048, 0.75, 512), (100, 0.5, 50), (1000, 0.9, 100), (2048, 0.3, 1440), (64, 0.7, 20), (4, 0.99, 1)],
)
def test_the_rounding_rule(units, fraction, kept):
    assert kept_units(units, fraction) == kept


def test_widths_can_be_set_for_each_layer():
    model, x = made("mlp_residual")
    small = prune_structured(model, 0.5, x, widths={"stem": 20, "blocks.1.0": 48})
    assert [block[3].weight.shape for block in small.blocks] == [(20, 24), (20, 48)]
    for widths, message in [
        ({"head": 2}, "the model's outputs"),
        ({"stem": 33}, "from 1 to 32"),
        ({"stem": 8, "blocks.0.3": 9}, "one width"),
    ]:
        with pytest.raises(BadInput, match=message):
            prune_structured(model, 0.5, x, widths=widths)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda self, x: self.b(self.a(x) + x), "inputs|fixed width"),
        (lambda self, x: self.b(self.a(x).softmax(dim=1)), "softmax mixes"),
        (lambda self, x: self.b(self.a(x).sort().values), "go into sort"),
        (lambda self, x: self.b(self.a(x).view(-1, 8)), r"fixes its width \(.*test_structured\.py, line"),
        (lambda self, x: self.b(y := self.a(x)) / y.shape[1], "depends on its width"),
        (lambda self, x: self.b(self.a(x)) + self.a.weight.sum(), "also used elsewhere"),
        (lambda self, x: self.b(self.a(x)[:, :4].repeat(1, 2)), "only some"),
    ],
)
def test_pruning_nothing_is_an_error_that_lists_the_reasons(function, reason):
    model = standardise(Forward(function, a=nn.Linear(8, 8), b=nn.Linear(8, 3)), (8,))
    with pytest.raises(BadInput, match=rf"would remove nothing.* a: [^;]*({reason}).*b: its units are the model's"):
        prune_structured(model, 0.5, torch.randn(32, 8))


def test_a_rerun_gives_the_same_model():
    first, second = (prune_structured(made("gru")[0], 0.5, made("gru")[1]).state_dict() for _ in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["mlp_layer_norm", "conv1d", "transformer", *spellings.SPELLINGS])
def test_a_rebuilt_model_is_stored_with_its_shapes(name, tmp_path):
    dense, x = made(name, 64)
    small = fold_batch_norms(prune_structured(dense, 0.5, x), x)
    save_compressed(small, {}, tmp_path / "small")
    loaded, _ = load_compressed(tmp_path / "small", FAMILIES[name].build())
    assert torch.equal(loaded(x).view_as(small(x)), small(x))


def test_a_stored_model_of_another_class_or_a_damaged_one_is_refused(tmp_path):
    save_compressed(made("conv1d")[0], {}, tmp_path / "small")
    with pytest.raises(BadInput, match="not made from a Recurrent"):
        load_compressed(tmp_path / "small", made("gru")[0])
    (tmp_path / "small").write_bytes((tmp_path / "small").read_bytes()[:-9])
    with pytest.raises(BadInput, match="damaged"):
        load_compressed(tmp_path / "small", made("conv1d")[0])


MORE_TRAINING = """
import sys, pathlib, torch, zoo
from sparsegate.exporter.compress.masks import apply_masks
from sparsegate.exporter.models.stored import load_compressed

model, masks = load_compressed(pathlib.Path(sys.argv[1]), zoo.mlp())
x = torch.from_numpy(zoo.FAMILIES["mlp"].inputs(256))
before, optimizer = model(x), torch.optim.SGD(model.parameters(), 0.1)
model.train()(x).square().mean().backward()
optimizer.step()
apply_masks(model, masks)
torch.save((before, model[4].weight), sys.argv[2])
"""


@pytest.mark.slow
def test_a_compressed_model_trains_on_in_a_fresh_process(tmp_path):
    dense, x = made("mlp")
    small, mask = prune_structured(dense, 0.5, x), (torch.arange(16) % 4 < 2).expand(16, 16)
    small[4].weight.data *= mask
    save_compressed(small, {"4.weight": mask}, tmp_path / "small")
    command = [sys.executable, "-c", MORE_TRAINING, tmp_path / "small", tmp_path / "result"]
    subprocess.run(command, cwd=Path(zoo.__file__).parent, check=True)
    before, weight = torch.load(tmp_path / "result")
    torch.testing.assert_close(before, small(x))
    assert torch.equal(weight != 0, mask)
    assert (weight != small[4].weight)[mask].all()
