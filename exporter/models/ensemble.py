"""Several checkpoints of one class as one model."""

from collections.abc import Sequence
from glob import glob
from pathlib import Path

import torch
from torch import Tensor, nn

from sparsegate.parity.errors import BadInput


class Ensemble(nn.Module):
    """Each member gives a table. `states` are the widths of their states, which follow one another in a sample."""

    def __init__(self, members: Sequence[nn.Module], states: Sequence[int], softmax: bool) -> None:
        super().__init__()
        self.members, self.states, self.softmax = nn.ModuleList(members), tuple(states), softmax

    def forward(self, samples: Tensor) -> Tensor:
        if not any(self.states):
            return self._mean([member(samples.clone()) for member in self.members])
        row, *states = samples.split([samples.shape[1] - sum(self.states), *self.states], 1)
        answers = [member(torch.cat([row, state], 1)) for member, state in zip(self.members, states, strict=True)]
        count = answers[0].shape[1] - self.states[0]
        return torch.cat([self._mean([own[:, :count] for own in answers]), *(own[:, count:] for own in answers)], 1)

    def _mean(self, outputs: list[Tensor]) -> Tensor:
        if self.softmax:
            outputs = [own.softmax(1) if own.shape[1] > 1 else own.sigmoid() for own in outputs]
        return sum(outputs[1:], outputs[0]) / len(outputs)


def checkpoints_of(first: Path, others: Sequence[str], root: Path) -> list[Path]:
    """Each file once, so that a pattern may catch `first` too."""
    found = {first.resolve(): first}
    for entry in others:
        names = [entry] if (root / entry).is_file() else sorted(glob(entry, root_dir=root))  # noqa: PTH207
        if not names:
            raise BadInput(f"[model] ensemble: '{entry}' matches no file in {root}")
        for name in names:
            found.setdefault((root / name).resolve(), root / name)
    if others and len(found) == 1:
        raise BadInput(f"[model] ensemble names no checkpoint but {first} itself")
    return list(found.values())
