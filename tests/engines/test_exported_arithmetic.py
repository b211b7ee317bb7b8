"""Arithmetic as people write it in torch, through the exporter and the `cpu` target, against torch."""

import math

import numpy as np
import pytest
import torch
from cpu_paths import built, row_by_row
from onnx_windows import windows_of
from spellings import Forward
from torch import nn
from torch.nn import functional as F

from sparsegate.engines.engine import Options
from sparsegate.exporter.export.to_onnx import export_onnx

ROWS, WIDTH = 10, 12
STEPS = torch.arange(float(ROWS))[:, None]
CAUSAL = torch.ones(ROWS, ROWS, dtype=torch.bool).tril()


def category(x):
    return (x[..., 0].clamp(-1.9, 1.9) + 2).floor().long()


def heads(x):
    return x.unflatten(-1, (3, 4)).transpose(1, 2)


def sparsemax(x):
    ordered, counts = x.sort(-1, descending=True)[0], torch.arange(1, WIDTH + 1)
    totals = ordered.cumsum(-1) - 1
    support = (counts * ordered > totals).sum(-1, keepdim=True)
    return (x - totals.gather(-1, support - 1) / support).clamp(min=0)


def best_experts(x):
    values, places = x.topk(3)
    return torch.zeros_like(x).scatter(-1, places, values.softmax(-1))


def rotary(x):
    angles = STEPS * 0.5 ** torch.arange(WIDTH // 2)
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.stack([even * angles.cos() - odd * angles.sin(), even * angles.sin() + odd * angles.cos()], -1)


def moving_average(x):
    padded = torch.cat([x[:, :1].repeat(1, 2, 1), x, x[:, -1:].repeat(1, 2, 1)], 1)
    return F.avg_pool1d(padded.transpose(1, 2), 5, 1)


def scanned(m, x):
    state, states = torch.zeros_like(x[:, 0]), torch.zeros_like(x)
    for step in range(ROWS):
        state = x[:, step].sigmoid() * state + m.linear(x[:, step])
        states[:, step] = state
    return states


def by_cells(m, x):
    state = (x.new_zeros(x.size(0), 5),) * 2
    for step in range(3):
        state = m.cell(x[:, step], state)
    return state


def decoded(m, x):
    _, state = m.lstm(x[:, :6])
    return m.lstm(x[:, 6:], state)[0]


def low_pass(x):
    return torch.fft.irfft(torch.fft.rfft(x, dim=1) * 0.5 ** STEPS[:6], n=ROWS, dim=1)


IDIOMS = {
    "roots and logarithms": lambda m, x: [
        x.sign() * x.abs().log1p(),
        (x * x + 1).rsqrt(),
        x.expm1(),
        (x.abs() + 1).log10(),
        x.abs() ** 0.3,
        2**x,
        x.square().reciprocal().clamp(max=4),
    ],
    "angles": lambda m, x: [
        x.sin(),
        x.cos(),
        x.atan(),
        torch.atan2(x, x.flip(1)),
        x.tanh().mul(0.9).acos(),
        x.asinh(),
        x.sinh(),
        x.tanh().mul(0.9).atanh(),
    ],
    "rare activations": lambda m, x: [
        F.glu(x),
        F.logsigmoid(x),
        F.softshrink(x),
        F.hardshrink(x),
        F.tanhshrink(x),
        F.celu(x, 0.5),
        F.softsign(x),
        F.elu(x) + 1,
        F.softplus(x, 2),
        F.hardsigmoid(x),
        x.erfc(),
        x.sigmoid().logit(1e-3),
    ],
    "conditions": lambda m, x: [
        torch.where(x > 0, x, x.exp()),
        x.masked_fill(x.abs() < 0.5, 0),
        (x > 0).all(1).float(),
        (x > 1).any(2).float(),
        (x > 0).sum(1).float(),
        torch.nan_to_num((x / x.relu()).log(), 0, 1, -1),
        x.lerp(x.flip(2), 0.3),
        torch.maximum(x, x.roll(1, 1)),
        x % 0.7,
        (x * 3).trunc(),
        x // 0.5,
    ],
    "statistics": lambda m, x: [
        x.std(1),
        x.var(2, unbiased=False),
        x.amax((1, 2))[:, None],
        x.min(1)[0],
        x.argmax(2).float(),
        x.logsumexp(1),
        x.norm(dim=2),
        x.norm(1, 1),
        x.norm(3, 1),
        x.prod(2),
    ],
    "order statistics": lambda m, x: [x.sort(1)[0], x.argsort(2).float(), x.topk(2, 1)[0]],
    "norms": lambda m, x: [
        F.normalize(x, dim=2),
        F.rms_norm(x, [WIDTH]),
        F.group_norm(x, 2),
        F.instance_norm(x),
        F.layer_norm(x, x.shape[1:]),
        F.cosine_similarity(x, x[:, -1:], 2),
        F.local_response_norm(x, 3),
    ],
    "running": lambda m, x: [
        x.cumsum(1),
        x.cumsum(2) / (STEPS + 1),
        x.diff(dim=1),
        x.flip(1).cumsum(1),
        x.logcumsumexp(1),
    ],
    "products": lambda m, x: [
        x @ x.mT,
        x.mT.bmm(x),
        torch.einsum("bti,btj->bij", x, x.tanh()),
        x[:, 0, :, None] * x[:, 1, None],
        torch.baddbmm(x[..., :ROWS], x, x.mT),
        (x @ x.mT).diagonal(dim1=1, dim2=2),
        (x @ x.mT).tril(),
        m.bilinear(x, x),
        x @ m.linear.bias,
    ],
    "distances": lambda m, x: [
        (x[:, :, None] - x[:, None]).square().sum(-1),
        F.pairwise_distance(x, x.flip(1)),
    ],
    "attention": lambda m, x: [
        F.scaled_dot_product_attention(*[heads(x)] * 3, is_causal=True),
        F.scaled_dot_product_attention(*[heads(x)] * 3, CAUSAL.T),
        m.attention(x[:, -1:], x, x)[0],
        m.attention(x, x, x, key_padding_mask=(x[..., 0] > 1) & (STEPS.T > 0))[0],
        (x @ x.mT).masked_fill(~CAUSAL, -math.inf).softmax(-1) @ x,
        rotary(x),
    ],
    "embeddings": lambda m, x: [
        m.embedding(category(x)),
        m.embedding.weight[category(x) - 2],
        F.one_hot(category(x), 4).float(),
        x.gather(2, category(x)[..., None]),
        m.embedding(torch.bucketize(x[:, 0].contiguous(), torch.tensor([-1.0, 0, 1]))),
    ],
    "selection": lambda m, x: [sparsemax(x), best_experts(x)],
    "layout": lambda m, x: [
        x.unfold(1, 4, 2),
        x.repeat_interleave(2, 1),
        x[:, [3, 1, 1]],
        x[:, [0, 2], [1, 3]],
        F.pad(x, (1, 2), "circular"),
        F.pad(x, (2, 0), "replicate"),
        F.pad(x, (0, 0, 1, -1), value=2),
        torch.cat([m.linear.bias.expand(x.size(0), 1, -1), x], 1),
        F.unfold(x[:, None], 2),
        F.pixel_shuffle(x.reshape(-1, 4, 5, 6), 2),
    ],
    "pools": lambda m, x: [
        moving_average(x),
        F.max_pool1d(x, 5, 3, ceil_mode=True),
        F.adaptive_avg_pool1d(x, 5),
        F.adaptive_avg_pool2d(x, (2, 3)),
        F.adaptive_max_pool1d(x, 1),
        F.avg_pool3d(x.reshape(-1, 1, 4, 5, 6), 2),
        F.lp_pool1d(x, 2, 2),
        F.interpolate(x, 17, mode="linear"),
        F.interpolate(x, scale_factor=2),
    ],
    "convolutions": lambda m, x: [
        m.depthwise(x.mT),
        m.up(x.mT),
        m.alone(x.mT.reshape(-1, 1, ROWS)).reshape(x.size(0), -1),
        m.volume(x.reshape(-1, 1, 4, 5, 6)),
    ],
    "a scan": lambda m, x: [scanned(m, x)],
    "recurrences": lambda m, x: [
        *by_cells(m, x),
        decoded(m, x),
        m.rnn(x)[0],
        m.each(x.mT.reshape(-1, ROWS, 1))[0][:, -1].reshape(x.size(0), -1),
    ],
    "spectra": lambda m, x: [torch.fft.rfft(x, dim=1).abs(), low_pass(x), torch.fft.fft2(x).real],
}


def model_of(idiom):
    torch.manual_seed(0)
    return Forward(
        lambda m, x: torch.cat([part.flatten(1) for part in idiom(m, x)], 1),
        linear=nn.Linear(WIDTH, WIDTH),
        bilinear=nn.Bilinear(WIDTH, WIDTH, 3),
        attention=nn.MultiheadAttention(WIDTH, 2, batch_first=True),
        embedding=nn.Embedding(4, 3),
        depthwise=nn.Conv1d(WIDTH, 2 * WIDTH, 3, padding=2, dilation=2, groups=WIDTH),
        up=nn.ConvTranspose1d(WIDTH, 6, 4, 2, 1, groups=2),
        alone=nn.Conv1d(1, 4, 4, 2),
        volume=nn.Conv3d(1, 2, 2, padding=1),
        cell=nn.LSTMCell(WIDTH, 5),
        lstm=nn.LSTM(WIDTH, 5, 2, batch_first=True),
        rnn=nn.RNN(WIDTH, 5, batch_first=True),
        each=nn.GRU(1, 3, batch_first=True),
    ).eval()


@pytest.mark.slow
@pytest.mark.parametrize("name", IDIOMS)
def test_it_gives_what_torch_does_and_the_same_bits_on_every_path(tmp_path, name):
    model, options = model_of(IDIOMS[name]), Options(window=ROWS)
    rows = np.random.default_rng(0).standard_normal((40, WIDTH), dtype=np.float32)
    x = windows_of(rows, options, (ROWS, WIDTH))
    export_onnx(model, x, tmp_path / "model.onnx")
    engine = built(tmp_path / "model.onnx", options)
    outputs, stream = engine(x), engine.stream()
    np.testing.assert_allclose(outputs, model(torch.from_numpy(x)).detach(), rtol=2e-5, atol=2e-5)
    np.testing.assert_array_equal(row_by_row(engine, x), outputs)
    np.testing.assert_array_equal([stream.push(row) for row in rows][ROWS - 1 :], outputs)
