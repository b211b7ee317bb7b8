"""Forecasting networks with a head of three classes. Each takes (batch, 16 rows, 8 features)."""

import math

import torch
from torch import nn
from torch.nn import functional as F

T, N = 16, 8


class RevIN(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(N)), nn.Parameter(torch.zeros(N))

    def forward(self, x, mode):
        if mode == "norm":
            self.mean = torch.mean(x, dim=1, keepdim=True).detach()
            self.stdev = torch.sqrt(torch.var(x, dim=1, keepdim=True, unbiased=False) + 1e-5).detach()
            return (x - self.mean) / self.stdev * self.weight + self.bias
        return (x - self.bias) / (self.weight + 1e-10) * self.stdev + self.mean


def moving_average(x, size=5):
    front, end = x[:, 0:1, :].repeat(1, size // 2, 1), x[:, -1:, :].repeat(1, size // 2, 1)
    return F.avg_pool1d(torch.cat([front, x, end], dim=1).permute(0, 2, 1), size, stride=1).permute(0, 2, 1)


class NBeats(nn.Module):
    """A trend block and a seasonal block, each taking its backcast from the input."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(T, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8)) for _ in range(2)
        )

    def basis(self, block, length):
        t = torch.arange(length) / length
        if block == 0:
            return torch.stack([t**i for i in range(4)])
        return torch.stack([wave(2 * math.pi * i * t) for wave in (torch.cos, torch.sin) for i in (1, 2)])

    def forward(self, x):
        residual, forecast = x[:, :, 0].flip(dims=(1,)), x[:, -1:, 0]
        for i, block in enumerate(self.blocks):
            theta = block(residual)
            residual = residual - torch.einsum("bp,pt->bt", theta[:, 4:], self.basis(i, T))
            forecast = forecast + theta[:, :4].mm(self.basis(i, 3))
        return forecast


class NHiTS(nn.Module):
    """Blocks at several rates: pooled on the way in, and interpolated on the way out."""

    def __init__(self):
        super().__init__()
        self.rates = [4, 2, 1]
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(N * T // r, 32), nn.SELU(), nn.Linear(32, T // r + 3)) for r in self.rates
        )

    def forward(self, x):
        x, forecast = x.transpose(1, 2), 0
        for rate, block in zip(self.rates, self.blocks, strict=True):
            theta = block(F.max_pool1d(x, rate, rate, ceil_mode=True).flatten(1))
            x = x - F.interpolate(theta[:, None, :-3], size=T, mode="linear")
            forecast += theta[:, -3:]
        return forecast


class DLinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.seasonal = nn.ModuleList(nn.Linear(T, 4) for _ in range(N))
        self.trend, self.head = nn.Linear(T, 4), nn.Linear(4 * N, 3)

    def forward(self, x):
        trend = moving_average(x)
        seasonal, trend = (x - trend).permute(0, 2, 1), trend.permute(0, 2, 1)
        out = torch.zeros([seasonal.size(0), seasonal.size(1), 4], dtype=seasonal.dtype).to(seasonal.device)
        for i in range(N):
            out[:, i, :] = self.seasonal[i](seasonal[:, i, :])
        return self.head((out + self.trend(trend)).flatten(1))


class PatchTST(nn.Module):
    def __init__(self):
        super().__init__()
        self.revin, self.pad, self.embed = RevIN(), nn.ReplicationPad1d((0, 4)), nn.Linear(8, 16)
        self.position = nn.Parameter(torch.empty(4, 16).uniform_(-0.02, 0.02))
        self.encoder = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)
        self.norm, self.forecast, self.head = nn.BatchNorm1d(16), nn.Linear(64, 2), nn.Linear(2 * N, 3)

    def forward(self, x):
        z = self.embed(self.pad(self.revin(x, "norm").permute(0, 2, 1)).unfold(dimension=-1, size=8, step=4))
        z = torch.reshape(z, (z.shape[0] * z.shape[1], z.shape[2], z.shape[3]))
        z = self.norm(self.encoder(z + self.position).transpose(1, 2))
        z = self.forecast(torch.reshape(z, (-1, N, z.shape[-2], z.shape[-1])).flatten(start_dim=-2))
        return self.head(self.revin(z.permute(0, 2, 1), "denorm").flatten(1))


class TSMixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.BatchNorm1d(T * N), nn.LayerNorm([T, N])
        self.time, self.features = nn.Linear(T, T), nn.Sequential(nn.Linear(N, 32), nn.ReLU(), nn.Linear(32, N))
        self.project, self.head = nn.Linear(T, 1), nn.Linear(N, 3)

    def forward(self, x):
        y = self.norm1(x.flatten(1)).view_as(x)
        x = x + F.relu(self.time(y.mT)).mT
        x = x + self.features(self.norm2(x))
        return self.head(self.project(x.swapaxes(1, 2)).squeeze(2))


class ITransformer(nn.Module):
    """Each series is a token."""

    def __init__(self):
        super().__init__()
        self.embed, self.q, self.k, self.v = nn.Linear(T, 16), nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 16)
        self.conv1, self.conv2, self.norm = nn.Conv1d(16, 32, 1), nn.Conv1d(32, 16, 1), nn.LayerNorm(16)
        self.projector = nn.Linear(16, 3)

    def forward(self, x):
        means = x.mean(1, keepdim=True).detach()
        x = x - means
        stdev = torch.sqrt(torch.var(x, dim=1, keepdim=True, unbiased=False) + 1e-5)
        x = self.embed((x / stdev).permute(0, 2, 1))
        B, L, _ = x.shape
        q, k, v = (layer(x).view(B, L, 2, -1) for layer in (self.q, self.k, self.v))
        weights = torch.softmax(torch.einsum("blhe,bshe->bhls", q, k) / math.sqrt(8), dim=-1)
        x = x + torch.einsum("bhls,bshd->blhd", weights, v).contiguous().view(B, L, -1)
        x = self.norm(x + self.conv2(F.gelu(self.conv1(x.transpose(-1, 1)))).transpose(-1, 1))
        y = self.projector(x).permute(0, 2, 1) * stdev[:, 0, :].unsqueeze(1).repeat(1, 3, 1)
        return (y + means)[:, :, 0]


class GatedResidual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.fc1, self.fc2, self.skip = nn.Linear(inputs, 16), nn.Linear(16, 2 * outputs), nn.Linear(inputs, outputs)
        self.norm = nn.LayerNorm(outputs)

    def forward(self, x):
        return self.norm(self.skip(x) + F.glu(self.fc2(F.elu(self.fc1(x))), dim=-1))


class TemporalFusion(nn.Module):
    """Variable selection, an LSTM, and causal attention whose heads share their values."""

    def __init__(self):
        super().__init__()
        self.embed, self.select = nn.Parameter(torch.randn(N, 8)), GatedResidual(N * 8, N)
        self.lstm, self.qk, self.value = nn.LSTM(8, 16, batch_first=True), nn.Linear(16, 32), nn.Linear(16, 16)
        self.after, self.head = GatedResidual(16, 16), nn.Linear(16, 3)

    def forward(self, x):
        embedded = x.unsqueeze(-1) * self.embed
        weights = self.select(embedded.flatten(-2)).softmax(-1)
        x = self.lstm((weights.unsqueeze(-1) * embedded).sum(dim=-2))[0]
        q, k = self.qk(x).view(-1, T, 2, 2, 8).permute(2, 0, 3, 1, 4)
        mask = torch.cumsum(torch.eye(T), 0).bool()
        scores = (q @ k.transpose(-2, -1) * 8**-0.5).masked_fill(~mask, -1e9)
        y = torch.mean(scores.softmax(-1) @ self.value(x).unsqueeze(1), dim=1)
        return self.head(self.after(x + y)[:, -1])


class Informer(nn.Module):
    """A circular token embedding, full attention with rotary positions and a class token, and distilling."""

    def __init__(self):
        super().__init__()
        self.token = nn.Conv1d(N, 16, 3, padding=1, padding_mode="circular", bias=False)
        self.distil = nn.Sequential(nn.Conv1d(16, 16, 3, padding=1), nn.ELU(), nn.MaxPool1d(3, 2, 1))
        self.cls, self.qkv, self.head = nn.Parameter(torch.randn(1, 1, 16)), nn.Linear(16, 48), nn.Linear(32, 3)
        self.register_buffer("inv_freq", 1 / 100 ** (torch.arange(0, 8, 2) / 8), persistent=False)

    def rotate(self, x):
        angles = torch.outer(torch.arange(x.shape[-2]).type_as(self.inv_freq), self.inv_freq).repeat_interleave(2, -1)
        return x * angles.cos() + torch.stack((-x[..., 1::2], x[..., ::2]), dim=-1).flatten(-2) * angles.sin()

    def forward(self, x):
        x = self.distil(self.token(x.permute(0, 2, 1))).transpose(1, 2)
        x = torch.cat((self.cls.expand(x.shape[0], -1, -1), x), dim=1)
        q, k, v = self.qkv(x).reshape(x.shape[0], -1, 3, 2, 8).permute(2, 0, 3, 1, 4).unbind(0)
        x = x + F.scaled_dot_product_attention(self.rotate(q), self.rotate(k), v).transpose(1, 2).reshape(x.shape)
        return self.head(x[:, [0, -1]].flatten(1))


class SCINet(nn.Module):
    """Even and odd rows scale and shift each other."""

    def __init__(self):
        super().__init__()
        self.phi, self.psi, self.update, self.predict = (
            nn.Sequential(nn.ReplicationPad1d(1), nn.Conv1d(N, 16, 3), nn.LeakyReLU(), nn.Conv1d(16, N, 1), nn.Tanh())
            for _ in range(4)
        )
        self.projection, self.head = nn.Conv1d(T, 2, 1, bias=False), nn.Linear(2 * N, 3)

    def forward(self, x):
        even, odd = x[:, ::2, :].permute(0, 2, 1), x[:, 1::2, :].permute(0, 2, 1)
        d, c = odd.mul(torch.exp(self.phi(even))), even.mul(torch.exp(self.psi(odd)))
        even, odd = (c + self.update(d)).permute(2, 0, 1), (d - self.predict(c)).permute(2, 0, 1)
        rows = [part[i].unsqueeze(0) for i in range(T // 2) for part in (even, odd)]
        y = torch.cat(rows, 0).permute(1, 0, 2)
        y += x
        return self.head(self.projection(y).flatten(1))
