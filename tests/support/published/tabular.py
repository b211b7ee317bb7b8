"""Networks for one row of features. Each takes (batch, 8) and gives three classes."""

import math

import torch
from torch import nn
from torch.nn import functional as F

N = 8


def sparsemax(z):
    z = z - z.max(dim=-1, keepdim=True).values
    ordered, _ = torch.sort(z, dim=-1, descending=True)
    sums, ranks = ordered.cumsum(-1) - 1, torch.arange(1, z.size(-1) + 1, device=z.device, dtype=z.dtype)
    support = (ranks * ordered > sums).sum(dim=-1, keepdim=True)
    return torch.clamp(z - sums.gather(-1, support - 1) / support.to(z.dtype), min=0)


class TabNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn, self.shared = nn.BatchNorm1d(N), nn.Linear(N, 32, bias=False)
        self.steps = nn.ModuleList(nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32)) for _ in range(3))
        self.attend = nn.ModuleList(nn.Sequential(nn.Linear(8, N, bias=False), nn.BatchNorm1d(N)) for _ in range(2))
        self.final = nn.Linear(8, 3, bias=False)

    def transform(self, x, step):
        x = F.glu(self.shared(x))
        y = self.steps[step](x)
        return torch.add(x, y[:, :16] * torch.sigmoid(y[:, 16:])) * torch.sqrt(torch.FloatTensor([0.5]))

    def forward(self, x):
        x = self.bn(x)
        prior, attention, decisions = torch.ones(x.shape).to(x.device), self.transform(x, 0)[:, 8:], []
        for step, attend in enumerate(self.attend, 1):
            mask = sparsemax(attend(attention) * prior)
            prior = torch.mul(1.3 - mask, prior)
            out = self.transform(mask * x, step)
            decisions.append(nn.ReLU()(out[:, :8]))
            attention = out[:, 8:]
        return self.final(torch.sum(torch.stack(decisions, dim=0), dim=0))


class FTTransformer(nn.Module):
    """Periodic embeddings of each feature, and a pre-norm encoder whose layers take time first."""

    def __init__(self):
        super().__init__()
        self.frequencies, self.cls = nn.Parameter(torch.randn(N, 8) / 10), nn.Parameter(torch.randn(16) / 4)
        self.weight = nn.Parameter(torch.randn(N, 16, 16) / 4)
        layer = nn.TransformerEncoderLayer(16, 2, 32, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
        self.head = nn.Sequential(nn.LayerNorm(16), nn.ReLU(), nn.Linear(16, 3))

    def forward(self, x):
        assert x.ndim == 2
        x = 2 * math.pi * self.frequencies[None] * x[..., None]
        x = (torch.cat([torch.cos(x), torch.sin(x)], -1)[..., None, :] @ self.weight).squeeze(-2)
        x = torch.cat([x, self.cls.expand(len(x), 1, -1)], dim=1)
        return self.head(self.encoder(x.transpose(1, 0))[-1])


class MixtureOfExperts(nn.Module):
    """Two of four experts answer, after a cross network."""

    def __init__(self):
        super().__init__()
        self.cross, self.pairs, self.router = nn.Linear(N, N), nn.Bilinear(N, N, 4), nn.Linear(N + 4, 4)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(N + 4, 32), nn.Hardswish(), nn.Linear(32, 3)) for _ in range(4)
        )

    def forward(self, x):
        x = torch.nan_to_num(x)
        x = torch.cat([torch.addcmul(x, x, self.cross(x), value=0.1), F.softsign(self.pairs(x, x))], 1)
        logits = self.router(x)
        best, chosen = logits.topk(2, dim=1)
        gates = torch.zeros_like(logits).scatter(1, chosen, best.softmax(1))
        return sum(gates[:, i : i + 1] * expert(x) for i, expert in enumerate(self.experts))


class KAN(nn.Module):
    """Kolmogorov-Arnold: a quadratic B-spline on each input, then Gaussian bumps on each hidden unit."""

    def __init__(self):
        super().__init__()
        self.register_buffer("grid", torch.linspace(-6, 6, 9).expand(N, -1).contiguous())
        self.base, self.spline = nn.Parameter(torch.randn(16, N) / 3), nn.Parameter(torch.randn(16, N, 6) / 10)
        self.centres, self.head = nn.Parameter(torch.linspace(-2, 2, 4), requires_grad=False), nn.Linear(64, 3)

    def forward(self, x):
        grid, u = self.grid, x.unsqueeze(-1)
        bases = ((u >= grid[:, :-1]) & (u < grid[:, 1:])).to(x.dtype)
        for k in (1, 2):
            rising = (u - grid[:, : -(k + 1)]) / (grid[:, k:-1] - grid[:, : -(k + 1)])
            falling = (grid[:, k + 1 :] - u) / (grid[:, k + 1 :] - grid[:, 1:-k])
            bases = rising * bases[:, :, :-1] + falling * bases[:, :, 1:]
        x = F.linear(F.silu(x), self.base) + F.linear(bases.view(x.size(0), -1), self.spline.view(16, -1))
        return self.head(torch.exp(-((x[..., None] - self.centres) ** 2)).view(*x.shape[:-1], -1))
