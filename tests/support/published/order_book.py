"""Order-book networks. Each takes (batch, 16 rows, 8 features) and gives three classes."""

import math

import torch
from torch import nn
from torch.nn import functional as F

T, N = 16, 8


class BiN(nn.Module):
    """Bilinear normalisation: a learned mix of z-scores over time and over features. Takes (batch, features, time)."""

    def __init__(self, d=N, t=T):
        super().__init__()
        self.d, self.t = d, t
        self.gain_t, self.shift_t = nn.Parameter(torch.ones(t, 1)), nn.Parameter(torch.zeros(t, 1))
        self.gain_d, self.shift_d = nn.Parameter(torch.ones(d, 1)), nn.Parameter(torch.zeros(d, 1))
        self.y1, self.y2 = nn.Parameter(torch.full((1,), 0.5)), nn.Parameter(torch.full((1,), 0.5))

    def forward(self, x):
        if self.y1[0] < 0:
            self.y1 = nn.Parameter(torch.full((1,), 0.01))
        if self.y2[0] < 0:
            self.y2 = nn.Parameter(torch.full((1,), 0.01))
        ones_t = torch.ones([self.t, 1], device=x.device)
        mean = torch.reshape(torch.mean(x, dim=2), (x.shape[0], self.d, 1))
        std = torch.reshape(torch.std(x, dim=2), (x.shape[0], self.d, 1))
        std[std < 1e-4] = 1
        over_time = (x - mean @ ones_t.T) / (std @ ones_t.T)
        over_time = (self.gain_d @ ones_t.T) * over_time + self.shift_d @ ones_t.T
        ones_d = torch.ones([self.d, 1], device=x.device)
        mean, std = torch.mean(x, dim=1).unsqueeze(-1), torch.std(x, dim=1).unsqueeze(-1)
        over_features = (x - torch.permute(mean @ ones_d.T, (0, 2, 1))) / torch.permute(std @ ones_d.T, (0, 2, 1))
        over_features = (ones_d @ self.gain_t.T) * over_features + ones_d @ self.shift_t.T
        return self.y1 * over_features + self.y2 * over_time


class Bilinear(nn.Module):
    def __init__(self, d1, d2, t1, t2):
        super().__init__()
        self.W1 = nn.Parameter(nn.init.kaiming_uniform_(torch.empty(d2, d1)))
        self.W2 = nn.Parameter(torch.randn(t1, t2) / math.sqrt(t1))
        self.B = nn.Parameter(torch.zeros(d2, t2))

    def forward(self, x):
        return F.relu(self.W1 @ x @ self.W2 + self.B)


class TemporalAttention(Bilinear):
    def __init__(self, d1, d2, t1, t2):
        super().__init__(d1, d2, t1, t2)
        self.t1 = t1
        self.W, self.mix = nn.Parameter(torch.full((t1, t1), 1 / t1)), nn.Parameter(torch.tensor([0.5]))

    def forward(self, x):
        self.mix.data.clamp_(0, 1)
        x = self.W1 @ x
        eye = torch.eye(self.t1, dtype=torch.float32)
        attention = torch.softmax(x @ (self.W - self.W * eye + eye / self.t1), dim=-1)
        return (self.mix[0] * x + (1 - self.mix[0]) * x * attention) @ self.W2 + self.B


class BiNCTABL(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.first, self.second = BiN(), Bilinear(N, 16, T, 8), Bilinear(16, 32, 8, 4)
        self.last, self.dropout = TemporalAttention(32, 3, 4, 1), nn.Dropout(0.1)

    def max_norm(self, w):
        with torch.no_grad():
            norm = torch.linalg.matrix_norm(w)
            if norm > 10:
                w *= torch.clamp(norm, max=10) / (1e-8 + norm)

    def forward(self, x):
        x = self.norm(torch.permute(x, (0, 2, 1)))
        for layer in (self.first, self.second):
            self.max_norm(layer.W1.data)
            self.max_norm(layer.W2.data)
            x = self.dropout(layer(x))
        return torch.softmax(torch.squeeze(self.last(x)), -1)


class Mix(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.fc, self.fc2, self.norm = (
            nn.Linear(inputs, 2 * inputs),
            nn.Linear(2 * inputs, outputs),
            nn.LayerNorm(outputs),
        )

    def forward(self, x):
        y = self.fc2(F.gelu(self.fc(x)))
        if y.shape[2] == x.shape[2]:
            y = y + x
        return F.gelu(self.norm(y))


class MLPLOB(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.first = BiN(), nn.Linear(N, 16)
        self.layers = nn.ModuleList([Mix(16, 16), Mix(T, T), Mix(16, 8), Mix(T, 4)])
        self.final = nn.ModuleList([nn.Linear(32, 16), nn.GELU(), nn.Linear(16, 3)])

    def forward(self, x):
        x = self.first(self.norm(x.permute(0, 2, 1)).permute(0, 2, 1))
        for layer in self.layers:
            x = layer(x).permute(0, 2, 1)
        x = x.reshape(x.shape[0], -1)
        for layer in self.final:
            x = layer(x)
        return x


class DualBlock(nn.Module):
    def __init__(self, width, outputs, heads=2):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(width, width * heads) for _ in range(3))
        self.attention = nn.MultiheadAttention(width * heads, heads, batch_first=True)
        self.w0, self.norm, self.mlp = nn.Linear(width * heads, width), nn.LayerNorm(width), Mix(width, outputs)

    def forward(self, x):
        y, weights = self.attention(self.q(x), self.k(x), self.v(x), average_attn_weights=False, need_weights=True)
        return self.mlp(self.norm(self.w0(y) + x)), weights


class TLOB(nn.Module):
    """Attention over time, then over features."""

    def __init__(self):
        super().__init__()
        self.norm, self.embed = BiN(), nn.Linear(N, 8)
        angles = torch.arange(T)[:, None] / 10000 ** (torch.arange(0, 8, 2) / 8)
        self.positions = torch.stack([angles.sin(), angles.cos()], -1).flatten(1)
        self.layers, self.head = nn.ModuleList([DualBlock(8, 4), DualBlock(T, 8)]), nn.Linear(32, 3)

    def forward(self, x):
        x = self.embed(self.norm(x.transpose(1, 2)).transpose(1, 2))
        x = x[:] + self.positions
        for i in range(len(self.layers)):
            x, _ = self.layers[i](x)
            x = x.permute(0, 2, 1)
        return self.head(x.reshape(x.shape[0], -1))


class TransLOB(nn.Module):
    """Causal convolutions, a ramp for position, and one masked block that is applied twice."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv1d(c, 14, 2, dilation=d) for c, d in [(N, 1), (14, 2), (14, 4)])
        self.norm, self.norm1, self.norm2 = nn.LayerNorm(14), nn.LayerNorm(15), nn.LayerNorm(15)
        self.qkv, self.out = nn.Linear(15, 45, bias=False), nn.Linear(15, 15)
        self.ff = nn.Sequential(nn.Linear(15, 32), nn.ReLU(), nn.Linear(32, 15))
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(T * 15, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 3))

    def forward(self, x):
        x = x.transpose(1, 2)
        for conv in self.convs:
            x = F.relu(conv(F.pad(x, (conv.dilation[0], 0))))
        x = self.norm(x.transpose(1, 2))
        b, t, _ = x.size()
        x = torch.cat((x, torch.linspace(-1, 1, t).view(1, t, 1).repeat(b, 1, 1)), -1)
        for _ in range(2):
            q, k, v = (p.reshape(b, t, 3, 5).transpose(1, 2).reshape(b * 3, t, 5) for p in self.qkv(x).chunk(3, -1))
            scores = torch.bmm(q, k.transpose(1, 2)) / math.sqrt(5)
            rows, columns = torch.triu_indices(t, t, offset=1)
            scores[:, rows, columns] = float("-inf")
            y = torch.bmm(F.softmax(scores, dim=2), v).view(b, 3, t, 5).transpose(1, 2).contiguous().view(b, t, 15)
            x = self.norm1(x + self.out(y))
            x = self.norm2(x + self.ff(x))
        return self.head(x)


class DAIN(nn.Module):
    """Deep adaptive input normalisation before an MLP."""

    def __init__(self):
        super().__init__()
        self.shift, self.scale, self.gate = nn.Linear(N, N, bias=False), nn.Linear(N, N, bias=False), nn.Linear(N, N)
        self.shift.weight.data, self.scale.weight.data = torch.eye(N) / 2, torch.eye(N)
        self.base = nn.Sequential(nn.Linear(T * N, 32), nn.ReLU(), nn.Dropout(0.5), nn.Linear(32, 3))

    def forward(self, x):
        x = x.transpose(1, 2)
        x = x - self.shift(torch.mean(x, 2)).view(x.size(0), x.size(1), 1)
        std = self.scale(torch.sqrt(torch.mean(x**2, 2) + 1e-8))
        std[std <= 1e-8] = 1
        x = x / std.view(std.size(0), std.size(1), 1)
        x = x * torch.sigmoid(self.gate(torch.mean(x, 2))).unsqueeze(2)
        return self.base(x.contiguous().view(x.size(0), T * N))


class Axis(nn.Module):
    def __init__(self, channels, length, heads=2):
        super().__init__()
        self.heads, self.qkv = heads, nn.Conv1d(channels, 3 * channels, 1, bias=False)
        self.bn, self.gate = nn.BatchNorm2d(heads), nn.Parameter(torch.tensor(0.3))
        self.relative = nn.Parameter(torch.randn(channels // heads, 2 * length - 1) / 4)
        self.register_buffer("index", (torch.arange(length)[:, None] - torch.arange(length) + length - 1).view(-1))

    def forward(self, x):
        n, w, c, h = x.shape
        q, k, v = torch.split(self.qkv(x.reshape(n * w, c, h)).reshape(n * w, self.heads, -1, h), c // self.heads, 2)
        relative = torch.index_select(self.relative, 1, self.index).view(-1, h, h)
        scores = torch.einsum("bgci,bgcj->bgij", q, k) + self.gate * torch.einsum("bgci,cij->bgij", q, relative)
        return torch.einsum("bgij,bgcj->bgci", F.softmax(self.bn(scores), dim=3), v).reshape(n, w, c, h)


class AxialLOB(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 8, 1), nn.BatchNorm2d(8), nn.ReLU())
        self.height, self.width = Axis(8, T), Axis(8, N)
        self.out, self.pool, self.head = nn.Conv2d(8, 2, 1), nn.AvgPool2d((2, 1)), nn.Linear(T * N, 3)

    def forward(self, x):
        x = self.stem(x.unsqueeze(1))
        y = self.height(x.permute(0, 3, 1, 2)).permute(0, 3, 2, 1)
        y = self.width(y).permute(0, 2, 1, 3)
        return self.head(torch.flatten(self.pool(self.out(F.relu(x + y))), 1))


class DeepLOBAttention(nn.Module):
    """DeepLOB's encoder, and a decoder that attends to it for two horizons. The last is served."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Sequential(
            nn.Conv2d(1, 8, (1, 2), (1, 2)), nn.LeakyReLU(0.01), nn.BatchNorm2d(8), nn.Conv2d(8, 8, (1, 4)), nn.Tanh()
        )
        self.wide, self.pooled = nn.Conv2d(8, 8, (4, 1), padding="same"), nn.Conv2d(8, 8, 1)
        self.encoder, self.decoder = nn.LSTM(16, 16, batch_first=True), nn.LSTM(19, 16, batch_first=True)
        self.head = nn.Linear(32, 3)

    def forward(self, x):
        x = self.conv(x[:, None, :, :])
        x = torch.cat((self.wide(x), self.pooled(F.max_pool2d(x, (3, 1), 1, (1, 0)))), dim=1).permute(0, 2, 1, 3)
        encoded, state = self.encoder(torch.reshape(x, (-1, x.shape[1], x.shape[2])))
        previous, context = torch.zeros(x.size(0), 1, 3), state[0].permute(1, 0, 2)
        previous[:, 0, 0] = 1
        for _ in range(2):
            y, state = self.decoder(torch.cat([previous, context], 2), state)
            context = torch.bmm(torch.bmm(y, encoded.transpose(1, 2)).softmax(-1), encoded)
            logits = self.head(torch.cat([context, y], 2))
            previous = logits.softmax(2)
        return logits.squeeze(1)


class BagOfFeatures(nn.Module):
    """Temporal bag of features: soft histograms of distances to codewords, over a long and a short span."""

    def __init__(self):
        super().__init__()
        self.conv, self.codewords = nn.Conv1d(N, 16, 3, padding=1), nn.Parameter(torch.randn(8, 16) / 2)
        self.head = nn.Sequential(nn.Linear(16, 32), nn.ELU(), nn.Linear(32, 3))

    def forward(self, x):
        x = torch.tanh(self.conv(x.transpose(1, 2))).transpose(1, 2)
        near = torch.exp(-torch.norm(x.unsqueeze(2) - self.codewords, dim=-1))
        near = F.normalize(near, p=1, dim=2)
        return self.head(8 * torch.cat([near[:, :-2].mean(1), near[:, -2:].sum(1) / 2], 1))


class OrderFlow(nn.Module):
    """Order-flow imbalance worked out inside the model, from two levels of price and size, before an LSTM."""

    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(6 + N, 16, batch_first=True), nn.Linear(16, 3)

    def forward(self, x):
        price, size = x[..., 0::2], x[..., 1::2].abs()
        move = torch.diff(price, dim=1)
        flow = torch.where(move > 0, size[:, 1:], size[:, 1:] - size[:, :-1]) - (move < 0).float() * size[:, :-1]
        flow = torch.sign(flow) * torch.log1p(flow.abs())
        imbalance = (flow[:, :, ::2] - flow[:, :, 1::2]).cumsum(1) / T
        _, (h, _) = self.lstm(torch.cat([flow, imbalance, x[:, 1:].clamp(-5, 5)], dim=-1))
        return F.log_softmax(self.head(h.squeeze(0)), dim=1)
