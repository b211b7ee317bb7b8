"""Forwards in the loose style of research code. Each takes (batch, 8) and gives (batch, 3)."""

import torch
from spellings import Forward
from torch import nn

SHAPE = (8,)


def model_of(forward, seed=0):
    torch.manual_seed(seed)
    parameters = {"w": nn.Parameter(torch.randn(16, 16)), "mix": nn.Parameter(torch.tensor([1.5]))}
    return Forward(forward, first=nn.Linear(8, 16), head=nn.Linear(16, 3), **parameters).eval()


def writes_a_slice(self, x):
    x[:, :4] = x[:, :4] * 0.25 + 1
    return self.head(self.first(x).relu())


def writes_through_views(self, x):
    x = self.first(x)
    x[:, 3] = x[:, 0] - x[:, 1]
    x[:, -4:] *= 2
    x[:, 5:7].neg_()
    x[:, 1::4] = x[:, 0::4]
    x.view(-1, 4, 4)[:, 1:3, -1] += 1
    return self.head(x)


def writes_listed_columns(self, x):
    x[:, [5, 0, -1]] = x[:, :3] / 2
    return self.head(self.first(x))


def writes_listed_pairs(self, x):
    x = self.first(x).view(-1, 4, 4)
    rows, columns = torch.triu_indices(4, 4, offset=1)
    x[:, rows, columns] = 0.5
    x[:, [0, -1], [0, 1]] = x[:, 2, :2] * 2
    return self.head(x.flatten(1))


def reads_a_layers_sizes(self, x):
    return self.head(self.first(x).view(-1, self.first.out_features).relu())


def writes_constants(self, x):
    x[:, 2:4] = 0
    x[:, [6, 7]] = 1.5
    return self.head(self.first(x))


def fills_a_new_tensor(self, x):
    hidden = torch.zeros(x.size(0), 16)
    for half in range(2):
        hidden[:, 8 * half : 8 * half + 8] = x * (half - 0.3)
    return self.head(hidden)


def writes_through_a_mask(self, x):
    x[x < -1] = -1
    x[:, x.new_ones(8).cumsum(0) > 6] = 0.5
    x[x[:, 0] > x[:, 1]] = 0
    return self.head(self.first(x))


def rewrites_what_a_mask_selects(self, x):
    x[x > 1] = x[x > 1].log() + 1
    hidden = self.first(x)
    negative = hidden < 0
    hidden[negative] *= 0.1
    return self.head(hidden)


def picks_columns_by_a_fixed_mask(self, x):
    chosen = torch.arange(8) % 4 < 2
    x[:, ~chosen] = x[..., chosen] / 2
    return self.head(self.first(x))


def branches_on_weights(self, x):
    if self.mix[0] > 1:
        x = -x
    if self.mix.item() < 0 or not self.w.any():
        x = 2 * x
    return self.head(self.first(x) * float(self.w.data.abs().max()))


def bounds_its_weights(self, x):
    if self.w.norm() > 2:
        self.w.data *= 2 / self.w.data.norm()
    self.head.weight.data = torch.renorm(self.head.weight.data, 2, 0, 0.5)
    with torch.no_grad():
        self.mix.clamp_(0, 1)
    self.first.bias.data[0] = 0
    return self.head(self.mix * self.first(x) @ self.w)


def replaces_a_parameter(self, x):
    if self.mix[0] > 1:
        self.mix = nn.Parameter(torch.ones(1))
    return self.head(self.mix * self.first(x))


def keeps_its_attention(self, x):
    self.attention = self.first(x).softmax(dim=1)
    return self.head(8 * self.attention)


def freezes_its_body(self, x):
    with torch.no_grad():
        hidden = self.first(x).relu()
        hidden *= 1
    return self.head(hidden)


def detaches_its_body(self, x):
    return self.head(self.first(x.data).relu().detach())


@torch.no_grad()
def has_no_gradient(self, x):
    return self.head(self.first(x).relu())


def makes_a_distribution(self, x):
    return torch.distributions.Categorical(logits=self.head(self.first(x).relu())).logits


def casts_to_double(self, x):
    hidden = self.first(x.to(torch.float64)) + torch.ones(16, dtype=torch.double)
    return self.head(hidden.relu().double())


FORWARDS = [
    *(writes_a_slice, writes_through_views, writes_listed_columns, writes_constants, fills_a_new_tensor),
    *(writes_through_a_mask, rewrites_what_a_mask_selects, picks_columns_by_a_fixed_mask),
    *(branches_on_weights, bounds_its_weights),
    *(replaces_a_parameter, keeps_its_attention, freezes_its_body, detaches_its_body, has_no_gradient),
    *(makes_a_distribution, casts_to_double, writes_listed_pairs, reads_a_layers_sizes),
]
