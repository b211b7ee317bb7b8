"""Decide which layers to compress, from what each one alone does to the model's outputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from sparsegate.exporter.compress.layers import Layer, flops
from sparsegate.exporter.errors import NoEffect
from sparsegate.parity.errors import BadInput


@dataclass(frozen=True)
class Policy:
    """`keep` and `force` are patterns of layer names, and `keys` are the three settings' names, for messages."""

    tolerance: float
    min_share: float
    keep: Sequence[str]
    force: Sequence[str]
    keys: tuple[str, str, str]

    def check(self, layers: list[Layer]) -> None:
        for key, patterns in zip(self.keys[1:], (self.keep, self.force), strict=True):
            for pattern in patterns:
                if not any(matches(layer, [pattern]) for layer in layers):
                    names = ", ".join(layer.name for layer in layers)
                    raise BadInput(f"[compress] {key}: '{pattern}' matches no layer. The layers are: {names}.")

    def exclusions(self, layers: list[Layer], obstacles: dict[str, str]) -> dict[str, str]:
        """Why each weight is not even tried, or ""."""
        for layer in layers:
            if layer.name in self.force and obstacles[layer.weight]:
                raise BadInput(f"[compress] {self.keys[2]} names {layer.name}, but {obstacles[layer.weight]}.")
        kept = {layer.weight: f"named in {self.keys[1]}" for layer in layers if matches(layer, self.keep)}
        return obstacles | kept

    def refusals(self, layers: list[Layer], errors: dict[str, float]) -> dict[str, str]:
        """Why each of the weights in `errors` is better left alone, or "" for those to compress.

        Independent errors add as squares, so each layer may use its share of the squared tolerance. The best of the
        others follow until `min_share` of the candidates' weights is reached, so that a recipe does what it says.
        """
        weights, arithmetic = sum(layer.size for layer in layers), flops(layers)
        candidates = [layer for layer in layers if layer.weight in errors]
        limits = {
            layer.weight: self.tolerance * ((layer.size / weights + layer.flops / arithmetic) / 2) ** 0.5
            for layer in candidates
        }
        chosen = [
            layer for layer in candidates if errors[layer.weight] <= limits[layer.weight] or matches(layer, self.force)
        ]
        wanted = self.min_share * sum(layer.size for layer in candidates)
        for layer in sorted(candidates, key=lambda layer: errors[layer.weight] ** 2 / layer.size):
            if layer not in chosen and (not chosen or sum(other.size for other in chosen) < wanted):
                chosen.append(layer)
        return {
            name: "" if any(layer.weight == name for layer in chosen) else self._too_sensitive(errors[name], limit)
            for name, limit in limits.items()
        }

    def _too_sensitive(self, error: float, limit: float) -> str:
        return f"it would move the outputs by {error:.2%}, and its part of {self.keys[0]} is {limit:.2%}"


def matches(layer: Layer, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(layer.name, pattern) or layer.name.startswith(f"{pattern}.") for pattern in patterns)


def no_effect(recipe: str, reasons: dict[str, str]) -> NoEffect:
    listed = "; ".join(f"{name.removesuffix('.weight')}: {reason}" for name, reason in reasons.items())
    return NoEffect(f"{recipe} would change nothing in this model: {listed or 'it has no weight matrix'}.")
