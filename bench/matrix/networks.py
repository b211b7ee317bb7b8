"""One untrained network for each family that is no plain MLP, at the size at which it is used."""

from itertools import pairwise

import torch
from torch import Tensor, nn

CLASSES = 3


class Residual(nn.Module):
    def __init__(self, features: int, width: int = 256) -> None:
        super().__init__()
        self.stem, self.head = nn.Linear(features, width), nn.Linear(width, CLASSES)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
            for _ in range(2)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        for block in self.blocks:
            x = x + block(x)
        return self.head.forward(x)


def temporal_convolution(features: int, width: int = 64) -> nn.Module:
    layers: list[nn.Module] = []
    for dilation in (1, 2, 4):
        layers += [nn.Conv1d(width if layers else features, width, 3, dilation=dilation), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(width, CLASSES))


class RecurrentNet(nn.Module):
    def __init__(self, cell: type[nn.LSTM | nn.GRU], features: int, layers: int = 2, width: int = 64) -> None:
        super().__init__()
        self.cell, self.head = cell(features, width, layers, batch_first=True), nn.Linear(width, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        return self.head.forward(self.cell(x)[0][:, -1])


class DeepLob(nn.Module):
    """The shape of Zhang, Zohren and Roberts's network, on ten levels."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.stem = nn.Sequential()
        for across, stride, activation in ((2, 2, nn.LeakyReLU), (2, 2, nn.Tanh), (features // 4, 1, nn.LeakyReLU)):
            self.stem.append(_unit(nn.Conv2d(32 if self.stem else 1, 32, (1, across), (1, stride)), activation))
            self.stem.extend(_unit(nn.Conv2d(32, 32, (4, 1)), activation) for _ in range(2))
        self.branches = nn.ModuleList(
            nn.Sequential(_unit(nn.Conv2d(32, 64, 1)), _unit(nn.Conv2d(64, 64, (taps, 1), padding=(taps // 2, 0))))
            for taps in (3, 5)
        )
        self.branches.append(nn.Sequential(nn.MaxPool2d((3, 1), 1, (1, 0)), _unit(nn.Conv2d(32, 64, 1))))
        self.recurrent = RecurrentNet(nn.LSTM, 192, layers=1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        return self.recurrent.forward(torch.cat([branch(x) for branch in self.branches], 1)[..., 0].transpose(1, 2))


def _unit(convolution: nn.Conv2d, activation: type[nn.Module] = nn.LeakyReLU) -> nn.Module:
    return nn.Sequential(convolution, activation(), nn.BatchNorm2d(convolution.out_channels, momentum=None))


class Transformer(nn.Module):
    def __init__(self, features: int, width: int = 64) -> None:
        super().__init__()
        self.embed, self.head = nn.Linear(features, width), nn.Linear(width, CLASSES)
        self.encoder = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.head.forward(self.encoder(self.embed(x)).mean(1))


class Bilinear(nn.Module):
    """Layers that mix the features and then the time, as in Tran and others' TABL."""

    def __init__(self, features: int, window: int) -> None:
        super().__init__()
        self.across, self.along = nn.Linear(features, 120), nn.Linear(window, 5)
        self.classes, self.attention, self.last = nn.Linear(120, CLASSES), nn.Linear(5, 5), nn.Linear(5, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.along(self.across(x).transpose(1, 2)).relu()
        x = self.classes(x.transpose(1, 2)).transpose(1, 2)
        return self.last.forward(x * self.attention(x).softmax(2))[..., 0]


class NormalisedBilinear(nn.Module):
    """Tran and others' BiN, which standardises each window along both its axes, before their three-layer C(TABL)."""

    def __init__(self, features: int, window: int) -> None:
        super().__init__()
        shapes = (features, 1), (1, window)
        self.gains, self.shifts = (nn.ParameterList(torch.rand(shape) for shape in shapes) for _ in range(2))
        self.blend = nn.Parameter(torch.full((3,), 0.5))
        sizes = (features, window), (60, 10), (120, 5), (CLASSES, 1)
        self.left = nn.ParameterList(torch.randn(to[0], at[0]) / at[0] ** 0.5 for at, to in pairwise(sizes))
        self.right = nn.ParameterList(torch.randn(at[1], to[1]) / at[1] ** 0.5 for at, to in pairwise(sizes))
        self.biases = nn.ParameterList(torch.randn(size) / 10 for size in sizes[1:])
        self.attention = nn.Parameter(torch.randn(5, 5) / 5)

    def forward(self, x: Tensor) -> Tensor:
        along_time, along_features = (
            gain * (x - x.mean(axis, keepdim=True)) / (x.std(axis, keepdim=True) + 1e-4) + shift
            for axis, gain, shift in zip((2, 1), self.gains, self.shifts, strict=True)
        )
        x = self.blend[0] * along_time + self.blend[1] * along_features
        for layer in range(2):
            x = (self.left[layer] @ x @ self.right[layer] + self.biases[layer]).relu()
        x = self.left[2] @ x
        x = self.blend[2] * x + (1 - self.blend[2]) * x * (x @ self.attention).softmax(2)
        scores: Tensor = x @ self.right[2] + self.biases[2]
        return scores[..., 0]
