import copy
import pickle

import pytest
import torch
import zoo
from spellings import Forward
from torch import nn
from torch.nn import functional

from sparsegate.exporter.models.attention import Attention, explicit_attention
from sparsegate.exporter.models.outputs import standardise
from sparsegate.parity.errors import BadInput


@pytest.mark.parametrize("name", zoo.FAMILIES)
def test_every_family_gives_a_table_at_any_batch_size(name):
    family = zoo.FAMILIES[name]
    model, x = family.make(), torch.from_numpy(family.inputs(4))
    assert model(x).shape == (4, family.outputs)
    torch.testing.assert_close(model(x[:1]), model(x)[:1])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_its_own_weights_and_still_gives_a_table(clone):
    family = zoo.FAMILIES["lstm_score"]
    model, x = family.make(), torch.from_numpy(family.inputs(4))
    twin = clone(model)
    twin.head.bias.data += 1
    torch.testing.assert_close(twin(x), model(x) + 1)


@pytest.mark.parametrize(
    ("function", "output"),
    [
        (lambda self, x: (x, self.head(x)), 1),
        (lambda self, x: {"logits": self.head(x)}, "logits"),
        (lambda self, x: torch.distributions.Normal(self.head(x), 1), "mean"),
        (lambda self, x: (torch.distributions.Bernoulli(logits=self.head(x)), x), "0.logits"),
    ],
)
def test_the_user_chooses_among_several_outputs(function, output):
    model, x = Forward(function, head=nn.Linear(4, 3)), torch.randn(2, 4)
    with pytest.raises(BadInput, match=rf"\[model\] output.*{output}"):
        standardise(model, (4,))
    assert torch.equal(standardise(model, (4,), output)(x), model.head(x))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda self, x: functional.dropout(self.head(x)), "different outputs for the same input"),
        (lambda self, x: self.head(x).softmax(dim=0), "depends on the other samples"),
        (lambda self, x: self.head(x) * (2 if len(x) == 1 else 1), "depends on the other samples"),
        (lambda self, x: self.head(x).argmax(dim=1), "returns torch.int64"),
        (lambda self, x: self.head(x)[:, None].expand(-1, 2, -1), r"returns shape \(5, 2, 3\)"),
        (lambda self, x: self.head(x[:, :3]), r"test_model_outputs\.py, line \d+.*input_shape"),
    ],
)
def test_a_model_that_cannot_be_served_says_why(function, message):
    with pytest.raises(BadInput, match=message):
        standardise(Forward(function, head=nn.Linear(4, 3)), (4,))


def test_real_examples_show_what_random_ones_hide():
    examples = torch.arange(1.0, 13).view(3, 4).numpy()
    noisy = Forward(lambda self, x: functional.dropout(self.head(x.log())), head=nn.Linear(4, 3))
    with pytest.raises(BadInput, match=r"training=self\.training"):
        standardise(noisy, (4,), examples=examples)
    looks_up = Forward(lambda self, x: self.table(x[:, 0].long()), table=nn.Embedding(10, 3))
    assert torch.equal(standardise(looks_up, (4,), examples=examples)(torch.ones(1, 4))[0], looks_up.table.weight[1])


def test_a_model_that_needs_float64_is_refused():
    def deviation(self, x):
        x = x.double()
        return self.head(x * x - x.mean(dim=1, keepdim=True) ** 2 - 2 * 5000 * (x - x.mean(dim=1, keepdim=True)))

    prices = 5000 + torch.randn(10, 4, generator=torch.Generator().manual_seed(0)).numpy()
    with pytest.raises(BadInput, match="other outputs in float32 than in float64"):
        standardise(Forward(deviation, head=nn.Linear(4, 3)), (4,), examples=prices)


def test_baking_a_copy_leaves_the_original_alone():
    model, x = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3))).eval(), torch.randn(2, 4)
    torch.testing.assert_close(standardise(copy.deepcopy(model), (4,))(x), model(x))


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("mask", [None, torch.eye(3, 5).bool(), torch.arange(60.0).view(4, 3, 5).sin()])
def test_explicit_attention_equals_torchs(batch_first, mask):
    torch.manual_seed(0)
    source = nn.MultiheadAttention(8, 2, batch_first=batch_first, bias=batch_first).eval()
    explicit = explicit_attention(nn.Sequential(source))[0]
    assert isinstance(explicit, Attention)
    query, key, value = (torch.randn((2, time, 8) if batch_first else (time, 2, 8)) for time in (3, 5, 5))
    padding = torch.tensor([[0, 0, 0, 0, 1]] * 2).to(torch.bool if mask is None else mask.dtype)
    options = {"attn_mask": mask, "key_padding_mask": padding}
    torch.testing.assert_close(explicit(query, key, value, **options), source(query, key, value, **options))
