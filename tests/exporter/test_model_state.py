"""A model with a memory is refused, and one with auxiliary outputs or a cache is not."""

import pytest
import torch
from torch import nn

from sparsegate.exporter.models.outputs import standardise
from sparsegate.parity.errors import BadInput


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lstm, self.head = nn.LSTM(4, 4, batch_first=True), nn.Linear(4, 3)
        self.attention = nn.MultiheadAttention(4, 1, batch_first=True)
        self.register_buffer("mean", torch.zeros(4))
        self.kept = None

    def run(self, x, state):
        y, state = self.lstm(x, state)
        return self.head(y[:, -1]), state


class Pair(Base):
    def forward(self, x, state=None):
        return self.run(x, state)


class Spread(Base):
    def forward(self, x, h=None, c=None):
        y, state = self.run(x, None if h is None else (h, c))
        return y, *state


class Keywords(Base):
    def forward(self, x, **given):
        return dict(zip((0, "memory"), self.run(x, given.get("memory")), strict=True))


class Required(Base):
    def forward(self, x, hidden):
        return self.run(x, hidden)


class Keeps(Base):
    def forward(self, x):
        y, self.kept = self.run(x, self.kept)
        return y


class Adapts(Base):
    def forward(self, x):
        self.mean.lerp_(x.mean((0, 1)), 1e-3)
        return self.head(x[:, -1] - self.mean)


class Differences(Base):
    def forward(self, x):
        last, self.kept = x if self.kept is None else self.kept, x
        return self.head((x - last)[:, -1])


class Attends(Base):
    def forward(self, x, mask=None, temperature=1.0, with_weights=True):
        y, self.kept = self.attention(x, x, x, attn_mask=mask)
        return self.head(y[:, -1]) / temperature, self.kept, y[:, -1, :3]


class Afresh(Pair):
    def forward(self, x):
        return super().forward(x)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (Pair, "returns a state and takes it back as 'state'"),
        (Spread, "returns a state and takes it back as 'h'"),
        (Keywords, "returns a state and takes it back as 'memory'"),
        (Required, "needs 'hidden'.*set .model. state"),
        (Keeps, "keeps a state between calls, in 'kept'"),
        (Adapts, "keeps a state between calls, in 'mean'"),
        (Differences, "keeps a state between calls, in 'kept'"),
    ],
)
def test_a_state_is_refused_by_name(kind, message):
    with pytest.raises(BadInput, match=message):
        standardise(kind(), (2, 4), 0)


@pytest.mark.parametrize(("kind", "window"), [(Attends, 2), (Afresh, 2), (Pair, 60)])
def test_outputs_that_are_not_fed_back_or_have_faded_are_dropped(kind, window):
    x = torch.randn(3, window, 4)
    torch.testing.assert_close(standardise(kind(), (window, 4), 0)(x), kind().eval()(x)[0])
