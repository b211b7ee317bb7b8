"""Hashes of a model's weights and of market data, which do not depend on how either was saved."""

import hashlib

import torch
from torch import nn

from sparsegate.parity.data.arrays import Array
from sparsegate.parity.data.market import StoredMarket

HASHED_ROWS = 1 << 16


def weights_sha256(model: nn.Module) -> str:
    tensors = (own.detach().flatten().view(torch.uint8).numpy() for own in (*model.parameters(), *model.buffers()))
    return hashlib.sha256(b"".join(sorted(hashlib.sha256(tensor.data).digest() for tensor in tensors))).hexdigest()


def rows_sha256(market: StoredMarket, rows: Array) -> str:
    """Of the times, symbols, quotes and features."""
    found = hashlib.sha256(repr((market.symbols, market.feature_names)).encode())
    for column in (market.times, market.symbol, market.bid, market.ask, market.features):
        for start in range(0, len(rows), HASHED_ROWS):
            found.update(column[rows[start : start + HASHED_ROWS]].data)
    return found.hexdigest()
