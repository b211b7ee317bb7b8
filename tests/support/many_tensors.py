"""Models that take more than one tensor. Each takes rows of 4 features, and gives 3 outputs."""

import torch
from torch import nn


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.lstm = nn.GRU(4, 8, 2, batch_first=True), nn.LSTM(4, 8, 2)
        self.cell, self.first, self.head = nn.LSTMCell(4, 8, bias=False), nn.Linear(4, 8), nn.Linear(8, 3)
        self.start = nn.Parameter(torch.randn(2, 1, 8))


class Gru(Base):
    def forward(self, x, mask=None, state=None):
        y, state = self.gru(x[:, None], state)
        return self.head(y).squeeze(), state


class Lstm(Base):
    def forward(self, x, hidden):
        y, hidden = self.lstm(x.unsqueeze(0), hidden)
        return self.head(y[-1]), hidden


class Spread(Base):
    def forward(self, x, h=None, c=None):
        h, c = self.cell(x, None if h is None else (h, c))
        return self.head(h), h, c


class LearnedStart(Base):
    def forward(self, x, state=None):
        y, state = self.gru(x[:, None], self.start.repeat(1, len(x), 1) if state is None else state)
        return self.head(y[:, 0]), state


class StartsFromItsRow(Base):
    def forward(self, x, memory=None):
        average = x if memory is None else memory["average"].lerp(x, 0.1)
        return {"logits": self.head(self.first(x - average / 2).relu()), "memory": {"average": average}}


class ByHand(Base):
    def init_hidden(self, batch):
        return torch.ones(batch, 8)

    def forward(self, x, h):
        h.mul_(0.5).add_(self.first(x).tanh())
        return self.head(h), h


class Counts(Base):
    def forward(self, x, state=None):
        return self.head(self.first(x)), (x, 1)


class Grows(Base):
    def forward(self, x, cache=None):
        cache = x[:, None] if cache is None else torch.cat([cache, x[:, None]], 1)
        return self.head(self.first(cache.mean(1))), cache


class Ignores(Base):
    def forward(self, x, state=None):
        return self.head(self.first(x)), x


class Holds(Base):
    def forward(self, x, held, state=None):
        y, state = self.gru(x[:, None], state)
        return 8 * self.head(y[:, 0] + self.first(x)) - held[:, None] * torch.tensor([1.0, 0, -1]), state


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.hour, self.head = nn.Conv1d(2, 16, 3), nn.Embedding(6, 4), nn.Linear(21, 3)

    def forward(self, book, hour, spread, scale=2):
        book *= scale
        return self.head(torch.cat([self.conv(book).relu().view(len(book), -1), self.hour(hour), spread], 1))


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.side, self.head = nn.Embedding(8, 3), nn.Linear(3, 3)

    def forward(self, x):
        return (self.head(x[:, :3]) + self.side((x[:, 3] + 2).long())).softmax(1)
