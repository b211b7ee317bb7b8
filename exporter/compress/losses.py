"""What training minimises."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from sparsegate.exporter.compress.data import Batch
from sparsegate.exporter.compress.settings import CompressSettings
from sparsegate.exporter.models.assemble import state_width
from sparsegate.parity.errors import BadInput

Loss = Callable[[nn.Module, Batch], Tensor]
COMMON_LEVEL = 0.5  # the weight of an error that all outputs share, against their differences
LEAST_SPREAD = 0.5  # of the widest output's: a narrower one is magnified to this


def outputs_of(model: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    outputs = model(inputs.clone())  # a forward may scale its input in place
    return outputs.reshape(len(inputs), -1)


@dataclass(frozen=True)
class Logits:
    """The scale on which errors are compared: the logarithm of probabilities, and any other output as it is."""

    probabilities: bool
    gains: Tensor | None = None  # for each output

    @classmethod
    def of(cls, outputs: Tensor) -> Self:
        return cls(outputs.shape[1] > 1 and bool((outputs >= 0).all() and ((outputs.sum(1) - 1).abs() < 1e-4).all()))

    @classmethod
    def balanced(cls, outputs: Tensor, state: int = 0) -> Self:
        """With a gain for each output that varies much less than the others, which would otherwise drown it.

        The last `state` outputs together count as much as those that are served.
        """
        if state:
            served, carried = outputs[:, :-state], outputs[:, -state:]
            own = cls.balanced(served).gains
            own = torch.ones_like(served[0]) if own is None else own
            gain = (served * own).std(dim=0).norm() / carried.std(dim=0).norm()
            return cls(False, torch.cat([own, gain.nan_to_num(1, 1).expand(state)]))
        plain, spreads = cls.of(outputs), outputs.std(dim=0, correction=0)
        varies = spreads > 1e-6 * outputs.abs().amax(dim=0)
        gains = (LEAST_SPREAD * spreads.max() / spreads).where(varies, 1).clamp(min=1)
        return plain if plain.probabilities else cls(False, gains)

    def __call__(self, outputs: Tensor) -> Tensor:
        if self.probabilities:
            return (outputs + 1e-6).log()
        return outputs if self.gains is None else outputs * self.gains.to(outputs.device)


def contrasts(outputs: Tensor) -> Tensor:
    """Shrink what all classes share: a decision rests on their differences. The rest is served too, so it counts."""
    return outputs if outputs.shape[1] == 1 else outputs - (1 - COMMON_LEVEL) * outputs.mean(dim=1, keepdim=True)


def label_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy, or squared error for a single score, over the rows whose label is known."""
    known = labels.isfinite()
    logits, labels = logits[known], labels[known]
    if logits.shape[1] == 1:
        return (logits[:, 0] - labels).square().sum() / max(len(labels), 1)
    if bool(((labels < 0) | (labels >= logits.shape[1]) | (labels != labels.round())).any()):
        raise BadInput(f"labels must be class indices from 0 to {logits.shape[1] - 1}: check [data] label.")
    return functional.cross_entropy(logits, labels.long(), reduction="sum") / max(len(labels), 1)


def classic_loss(logits: Tensor, teacher: Tensor, labels: Tensor, alpha: float, temperature: float) -> Tensor:
    """(1 − α)·cross-entropy + α·T²·KL, after Hinton, Vinyals and Dean (2015)."""
    soft, target = (logits / temperature).log_softmax(1), (teacher / temperature).log_softmax(1)
    divergence = functional.kl_div(soft, target, reduction="batchmean", log_target=True)
    return (1 - alpha) * label_loss(logits, labels) + alpha * temperature**2 * divergence


def labels_of(batch: Batch, purpose: str) -> Tensor:
    if batch.labels is None:
        raise BadInput(f"{purpose} needs labels: name a column in [data] label, or define them in [labels].")
    return batch.labels


def supervised(dense: nn.Module, examples: Tensor) -> Loss:
    """Training on the labels alone. The dense model only shows whether the outputs are probabilities."""
    with torch.no_grad():
        logits = Logits.of(outputs_of(dense, examples))
    purpose = "training without distillation"
    return lambda model, batch: label_loss(logits(outputs_of(model, batch.inputs)), labels_of(batch, purpose))


def distillation(dense: nn.Module, examples: Tensor, settings: CompressSettings) -> Loss:
    """The loss that `[compress] loss` names, with `dense` as the teacher."""
    with torch.no_grad():
        shown = outputs_of(dense, examples)
    logits = Logits.balanced(shown, state_width(dense)) if settings.loss == "logits" else Logits.of(shown)
    teacher = copy.deepcopy(dense).eval()
    if settings.loss == "classic" and shown.shape[1] == 1:
        raise BadInput('[compress] loss = "classic" needs classes, and the model gives one score: use "logits".')

    def loss(model: nn.Module, batch: Batch) -> Tensor:
        targets = batch.targets
        if targets is None:
            with torch.no_grad():
                targets = outputs_of(teacher.to(batch.inputs.device), batch.inputs)
        ours, theirs = logits(outputs_of(model, batch.inputs)), logits(targets)
        if settings.loss == "logits":
            return contrasts(ours - theirs).square().mean()
        labels = labels_of(batch, '[compress] loss = "classic"')
        # A softmax is blind to a shift of all the logits, but they are served as they are.
        shift = 0 if logits.probabilities else (COMMON_LEVEL * (ours - theirs).mean(dim=1)).square().mean()
        return classic_loss(ours, theirs, labels, settings.alpha, settings.temperature) + shift

    return loss
