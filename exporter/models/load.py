"""Build the dense model that the config names, and load its weights strictly."""

import re
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from sparsegate.exporter.models.archive import is_archive, read_archive
from sparsegate.exporter.models.arguments import with_attributes
from sparsegate.exporter.models.assemble import assemble, member_of
from sparsegate.exporter.models.blame import explain
from sparsegate.exporter.models.checkpoint import COUNTERS, Weights, only_set, read_weight_sets, without_wrappers
from sparsegate.exporter.models.ensemble import checkpoints_of
from sparsegate.exporter.models.program import Program
from sparsegate.exporter.models.settings import ModelSettings
from sparsegate.parity.data.market import Samples
from sparsegate.parity.errors import BadInput
from sparsegate.parity.trading.decisions import DecisionSettings
from sparsegate.parity.user_code import load_callable

FREE_BATCH = " An archive needs a free batch size: export it with dynamic_shapes=({0: torch.export.Dim.AUTO},)."
TRAINING = re.compile(r"\w*(loss|criterion|metric)", re.IGNORECASE)  # what a training wrapper keeps beside its model


def load_model(
    checkpoint: Path,
    settings: ModelSettings,
    root: Path,
    samples: Callable[[], Samples] | None = None,
    rule: DecisionSettings | None = None,
) -> nn.Module:
    """The fp32 model on the CPU, in eval mode, returning (batch, outputs).

    It is tried on a few real `samples`. They are asked for last, because market data can take minutes to read.
    """
    models = {path: _loaded(path, settings, root) for path in checkpoints_of(checkpoint, settings.ensemble, root)}
    real, members = samples() if samples else None, []
    for path, model in models.items():
        try:
            members.append(member_of(model, settings, real))
        except BadInput as error:
            did_not_run = isinstance(model, Program) and error.__cause__ is not None
            raise BadInput(f"{path}: {error}{FREE_BATCH if did_not_run else ''}") from error
    return assemble(members, settings, real, rule)


def _loaded(checkpoint: Path, settings: ModelSettings, root: Path) -> nn.Module:
    if settings.class_ is not None:
        sets = read_weight_sets(checkpoint, settings.key and settings.key.partition(":")[0])
        model = _construct(settings.class_, settings, root)
        model.load_state_dict(_matching(checkpoint, sets, model, settings.key))
    elif is_archive(checkpoint):
        model = Program(read_archive(checkpoint))
    else:
        read_weight_sets(checkpoint)  # a missing or damaged file is the first thing to fix
        raise BadInput(
            f"{checkpoint} holds only weights. Name their class in the config: [model] class = 'file.py:Name'"
        )
    _check_values(checkpoint, model)
    return model


def _construct(spec: str, settings: ModelSettings, root: Path) -> nn.Module:
    make = load_callable(spec, root)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = make(**with_attributes(settings.args))
    except (Exception, SystemExit) as error:
        raise BadInput(f"{spec} cannot be built with [model] args = {settings.args}: {explain(error)}") from error
    if not isinstance(model, nn.Module):
        raise BadInput(f"[model] class = '{spec}' gives a {type(model).__name__}, and must give a torch.nn.Module")
    return model.cpu().float()


def _matching(path: Path, sets: dict[str, Weights], model: nn.Module, key: str | None) -> Weights:
    """The one set of weights that has exactly the model's keys and shapes."""
    own = model.state_dict(keep_vars=True)
    wanted = {without_wrappers(name): name for name in own if not name.endswith(COUNTERS)}
    tensors = {name: id(own[full]) for name, full in wanted.items()}
    weights = _choose(path, sets, tensors, key)
    loaded = {tensors[name]: tensor for name, tensor in weights.items() if name in tensors}
    faults = {
        "tied in the model, but not in the file": [
            f"'{name}'" for name in tensors if name in weights and not _equal(weights[name], loaded[tensors[name]])
        ],
        "missing from the file": [f"'{name}'" for name in wanted if name not in weights],
        "not in the model": [f"'{name}'" for name in weights if name not in wanted],
        "of another shape": [
            f"'{name}' is {tuple(tensor.shape)} in the file and {tuple(own[wanted[name]].shape)} in the model"
            for name, tensor in weights.items()
            if name in wanted
            and not nn.parameter.is_lazy(own[wanted[name]])
            and tensor.shape != own[wanted[name]].shape
        ],
    }
    if any(faults.values()):
        listed = " ".join(f"Keys {fault}: {_some(names)}." for fault, names in faults.items() if names)
        raise BadInput(f"{path} does not fit {type(model).__name__}. {listed} Check [model] class, args and key.")
    own.update({wanted[name]: tensor for name, tensor in weights.items()})
    return own


def _choose(path: Path, sets: dict[str, Weights], wanted: dict[str, int], key: str | None) -> Weights:
    """The weights nearest to the wanted names: a whole set, or those under one prefix, such as Lightning's `model.`.

    Names with one number in `wanted` are names of one tensor.
    """
    options: dict[str, Weights] = {}
    beside: dict[str, list[str]] = {}
    for where, stored in sets.items():
        options[where] = whole = {without_wrappers(n): t for n, t in stored.items() if not n.endswith(COUNTERS)}
        for prefix in sorted({name.removesuffix(own) for name in whole for own in wanted if name.endswith(f".{own}")}):
            part = f"{where}:{prefix}"
            options[part] = {name.removeprefix(prefix): whole[name] for name in whole if name.startswith(prefix)}
            beside[part] = [f"'{name}'" for name in whole if not name.startswith(prefix) and not TRAINING.match(name)]
    for part, weights in options.items():  # safetensors keeps one name of a tensor that has several
        given = {wanted[name]: tensor for name, tensor in weights.items() if name in wanted}
        options[part] = {name: given[tensor] for name, tensor in wanted.items() if tensor in given} | weights
    if key is not None and key not in sets:
        if key not in options:
            raise BadInput(f"{path} has nothing under [model] key = '{key}'. It has: {', '.join(map(repr, options))}")
        return options[key]
    distance = {where: len(weights.keys() ^ set(wanted)) for where, weights in options.items()}
    best = min(options, key=distance.__getitem__)
    if distance[best]:
        return options[best]
    weights = only_set(path, {where: options[where] for where in options if not distance[where]})
    if beside.get(best):
        raise BadInput(
            f"{path} also holds keys that are not in the model: {_some(beside[best])}. "
            f"If they play no part in trading, set [model] key = '{best}'."
        )
    return weights


def _equal(first: Tensor, second: Tensor) -> bool:
    return first is second or torch.equal(first.nan_to_num(), second.nan_to_num())


def _some(items: list[str]) -> str:
    return ", ".join(items[:4]) + (f" and {len(items) - 4} more" if len(items) > 4 else "")


def _check_values(path: Path, model: nn.Module) -> None:
    parameters = dict(model.named_parameters())
    for name, tensor in model.state_dict().items():
        # A buffer may be an attention mask, where minus infinity is meant.
        learned = name in parameters or "running_" in name
        bad = ~tensor.isfinite() if learned else tensor.isnan()
        if name.endswith("running_var"):
            bad |= tensor < 0
        if bad.any():
            place = bad.nonzero()[0].tolist()
            raise BadInput(
                f"{path}: '{name}'{place} is {tensor[tuple(place)].item()}. Training diverged or the file is "
                "damaged: use an earlier checkpoint."
            )
