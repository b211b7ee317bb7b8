"""Tiers for features that are already on the device, as torch tensors."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from sparsegate.engines.cuda import card
from sparsegate.engines.engine import non_finite
from sparsegate.engines.errors import BadFeatures
from sparsegate.engines.tiered import TieredEngine
from sparsegate.engines.tiers import ProvenRange


class DeviceTiers(nn.Module):
    """`first_tier` answers the samples that are surely within the proven range. The rest go through the host."""

    bounds: Tensor

    def __init__(self, engine: TieredEngine, first_tier: Callable[[Tensor], Tensor], device: str) -> None:
        super().__init__()
        self._engine, self.first_tier = engine, first_tier
        options, features = engine.options, engine.row_features
        self._row_axis, self._rows = (
            (1, (features, options.window)) if options.features_first else (2, (options.window, features))
        )
        proven = engine.proven_range or ProvenRange.of_finite_rows(features)
        self._most_squares = proven.sure_sum_of_squares
        with card.exclusive():
            bounds = torch.tensor(proven.bounds, device=device)
        self.register_buffer("bounds", bounds[:, :, None] if options.features_first else bounds, persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        wanted = (torch.float32, self._engine.input_shape, self.bounds.device)
        if (found := (features.dtype, tuple(features.shape[1:]), features.device)) != wanted:
            raise BadFeatures(f"the features' type, sample shape and device must be {wanted}, and are {found}")
        with card.exclusive():
            outputs = self.first_tier(features)
            settled = self._surely_inside(features.detach()) & outputs.isfinite().all(1)
            # This waits for the GPU, as it must before another caller reuses the first tier's buffers.
            rest = (~settled).nonzero()[:, 0]
        if len(rest):
            outputs = outputs.index_put((rest,), self._through_host(features.detach(), rest))
        self._engine.count(len(features) - len(rest))
        return outputs

    def _surely_inside(self, features: Tensor) -> Tensor:
        low, high, center, inverse_scale = self.bounds
        rows = features.reshape(len(features), *self._rows)
        squares = ((rows - center) * inverse_scale).square().sum(self._row_axis)
        inside: Tensor = (rows.clamp(low, high) == rows).flatten(1).all(1) & (squares <= self._most_squares).all(1)
        return inside

    def _through_host(self, features: Tensor, places: Tensor) -> Tensor:
        samples = features[places].cpu().numpy()
        if not np.isfinite(samples).all():
            raise non_finite(features.cpu().numpy())  # which names the place in the caller's batch
        return torch.from_numpy(self._engine(samples)).to(features.device)
