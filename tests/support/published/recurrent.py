"""Recurrent and convolutional stock models. Each takes (batch, 16 rows, 8 features) and gives three classes."""

import math

import torch
from torch import nn
from torch.nn import functional as F

T, N = 16, 8


class Chomp(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.size = size

    def forward(self, x):
        return x[:, :, : -self.size].contiguous()


class TemporalBlock(nn.Module):
    def __init__(self, inputs, outputs, dilation):
        super().__init__()
        norm, pad = nn.utils.parametrizations.weight_norm, 2 * dilation
        self.conv1 = norm(nn.Conv1d(inputs, outputs, 3, padding=pad, dilation=dilation))
        self.conv2 = norm(nn.Conv1d(outputs, outputs, 3, padding=pad, dilation=dilation))
        self.relu = nn.ReLU()
        self.net = nn.Sequential(self.conv1, Chomp(pad), self.relu, nn.Dropout(0.1), self.conv2, Chomp(pad), self.relu)
        self.downsample = nn.Conv1d(inputs, outputs, 1) if inputs != outputs else None

    def forward(self, x):
        return self.relu(self.net(x) + (x if self.downsample is None else self.downsample(x)))


class TCN(nn.Module):
    def __init__(self):
        super().__init__()
        self.network, self.linear = nn.Sequential(TemporalBlock(N, 16, 1), TemporalBlock(16, 16, 2)), nn.Linear(16, 3)

    def forward(self, x):
        return self.linear(self.network(x.transpose(1, 2))[:, :, -1]).squeeze()


class WaveNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.start = nn.Conv1d(N, 16, 1)
        self.gated = nn.ModuleList(nn.Conv1d(16, 32, 2, dilation=2**i) for i in range(3))
        self.skip = nn.ModuleList(nn.Conv1d(16, 16, 1) for _ in range(3))
        self.end = nn.Sequential(nn.PReLU(16), nn.Conv1d(16, 3, 1))

    def forward(self, x):
        x, skips = self.start(x.permute(0, 2, 1)), []
        for gated, skip in zip(self.gated, self.skip, strict=True):
            value, gate = gated(x).chunk(2, dim=1)
            y = torch.tanh(value) * torch.sigmoid(gate)
            skips.append(skip(y)[..., -1:])
            x = (y + x[:, :, -y.size(2) :]) * math.sqrt(0.5)
        return self.end(torch.stack(skips).sum(0)).squeeze(-1)


class ALSTM(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.rnn = nn.Sequential(nn.Linear(N, 16), nn.Tanh()), nn.GRU(16, 16, 2, batch_first=True)
        self.attend = nn.Sequential(nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 1, bias=False), nn.Softmax(dim=1))
        self.fc_out = nn.Linear(32, 3)

    def forward(self, inputs):
        out, _ = self.rnn(self.net(inputs.view(len(inputs), T, -1)))
        attended = torch.sum(torch.mul(out, self.attend(out)), dim=1)
        return self.fc_out(torch.cat((out[:, -1, :], attended), dim=1))


class DARNN(nn.Module):
    """Attention over the input series at each step of a cell, for the last four rows."""

    def __init__(self):
        super().__init__()
        self.cell, self.score, self.head = nn.LSTMCell(N, 16), nn.Linear(32 + T, 1), nn.Linear(16, 3)

    def forward(self, x):
        h, c = x.new_zeros(x.size(0), 16), x.new_zeros(x.size(0), 16)
        encoded = torch.zeros(x.size(0), 4, 16)
        for t in range(4):
            both = [state.repeat(N, 1, 1).permute(1, 0, 2) for state in (h, c)]
            scores = self.score(torch.cat((*both, x.permute(0, 2, 1)), dim=2).view(-1, 32 + T))
            h, c = self.cell(N * F.softmax(scores.view(-1, N), dim=1) * x[:, T - 4 + t, :], (h, c))
            encoded[:, t, :] = h
        return self.head(encoded.max(dim=1)[0] + h)


class SFM(nn.Module):
    """State frequency memory, over the last four rows."""

    def __init__(self):
        super().__init__()
        self.W, self.U = nn.Parameter(torch.randn(N, 36) / 3), nn.Parameter(torch.randn(8, 36) / 3)
        self.amplitude, self.head = nn.Parameter(torch.randn(4, 1) / 2), nn.Linear(8, 3)

    def forward(self, x):
        h, real, imaginary = torch.zeros(x.shape[0], 8).to(x.device), 0, 0
        for time, row in enumerate(x[:, -4:].unbind(1), 1):
            z = torch.matmul(row, self.W) + torch.matmul(h, self.U)
            i, keep, o, frequency = F.hardsigmoid(z[:, 8:]).split([8, 8, 8, 4], dim=1)
            forget, c = keep.unsqueeze(2) * frequency.unsqueeze(1), (i * z[:, :8].tanh()).reshape(-1, 8, 1)
            omega = 2 * math.pi * time * torch.arange(4) / 4
            real, imaginary = forget * real + c * torch.cos(omega), forget * imaginary + c * torch.sin(omega)
            power = (torch.square(real) + torch.square(imaginary)).reshape(-1, 4)
            h = o * torch.tanh(torch.matmul(power, self.amplitude).reshape(-1, 8) + z[:, :8])
        return self.head(h)


class LSTNet(nn.Module):
    """A convolution, a GRU, a GRU that skips through time, and an autoregressive path."""

    def __init__(self):
        super().__init__()
        self.conv, self.gru, self.skip = nn.Conv2d(1, 16, (5, N)), nn.GRU(16, 16), nn.GRU(16, 4)
        self.linear, self.highway = nn.Linear(16 + 3 * 4, 3), nn.Linear(4, 1)

    def forward(self, x):
        batch = x.size(0)
        c = torch.squeeze(F.relu(self.conv(x.view(-1, 1, T, N))), 3)
        r = torch.squeeze(self.gru(c.permute(2, 0, 1).contiguous())[1], 0)
        s = c.view(batch, 16, 4, 3).permute(2, 0, 3, 1).contiguous().view(4, batch * 3, 16)
        y = self.linear(torch.cat((r, self.skip(s)[1].view(batch, 12)), 1))
        return y + self.highway(x[:, -4:, :3].permute(0, 2, 1).contiguous().view(-1, 4)).view(-1, 3)


class LSTMFCN(nn.Module):
    """A bidirectional LSTM beside convolutions with squeeze and excitation."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(N, 8, batch_first=True, bidirectional=True)
        self.conv = nn.Sequential(
            nn.Conv1d(N, 16, 5, padding=2, padding_mode="reflect"), nn.GroupNorm(4, 16), nn.Mish()
        )
        self.pool, self.head = nn.AdaptiveAvgPool1d(1), nn.Linear(32, 3)
        self.excite = nn.Sequential(nn.Linear(16, 4), nn.ReLU(inplace=True), nn.Linear(4, 16), nn.Sigmoid())

    def forward(self, x):
        self.lstm.flatten_parameters()
        h = self.lstm(x)[1][0]
        y = self.conv(x.transpose(2, 1))
        b, c, _ = y.size()
        y = y * self.excite(self.pool(y).view(b, c)).view(b, c, 1).expand_as(y)
        return self.head(torch.cat((h[-2], h[-1], F.adaptive_max_pool1d(y, 1)[..., 0]), dim=1))


class Mamba(nn.Module):
    """One selective state-space block, scanned in Python over the last six rows."""

    def __init__(self):
        super().__init__()
        self.inner, self.conv = nn.Linear(N, 32), nn.Conv1d(16, 16, 3, groups=16, padding=2)
        self.select, self.dt = nn.Linear(16, 10, bias=False), nn.Linear(2, 16)
        self.A_log = nn.Parameter(torch.log(torch.arange(1.0, 5).repeat(16, 1)))
        self.D, self.norm, self.head = nn.Parameter(torch.ones(16)), nn.RMSNorm(16, eps=1e-2), nn.Linear(16, 3)

    def forward(self, x):
        u, z = self.inner(x[:, -6:]).chunk(2, dim=-1)
        u = F.silu(self.conv(u.transpose(1, 2))[:, :, :6].transpose(1, 2))
        delta, B, C = self.select(u).split([2, 4, 4], dim=-1)
        delta = F.softplus(self.dt(delta))
        decay = torch.exp(torch.einsum("bld,dn->bldn", delta, -torch.exp(self.A_log.float())))
        drive = torch.einsum("bld,bln,bld->bldn", delta, B, u)
        h, ys = torch.zeros((x.shape[0], 16, 4), device=x.device), []
        for i in range(6):
            h = decay[:, i] * h + drive[:, i]
            ys.append(torch.einsum("bdn,bn->bd", h, C[:, i, :]))
        return self.head(self.norm((torch.stack(ys, dim=1) + u * self.D) * F.silu(z))[:, -1])
