"""What to try after a refusal."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from sparsegate.parity.gate import checks
from sparsegate.parity.gate.results import Check
from sparsegate.parity.records import LayerRecord

_MORE_DATA = "Bring more data from after trained_until: more days or more symbols."
_FAST, _FAST_TARGET, _UNCOMPRESSED = "+fast", "cpu", "none"  # as recipes and targets are spelt
_EVIDENCE = (checks.ROWS, checks.STRETCHES, checks.CHANGES, checks.BASKETS, checks.HOLDINGS)
_FOR_CHECK = {
    checks.OUTPUTS: "No limit allows unusable outputs. Fix the model, or leave the engine out with --target.",
    checks.ROWS: _MORE_DATA,
    checks.STRETCHES: _MORE_DATA,
    checks.BASKETS: _MORE_DATA,
    checks.HOLDINGS: _MORE_DATA,
    checks.CHANGES: "The dense model hardly trades here. Check [decision], or bring data on which it trades.",
    checks.SHARPE: "Compression adds no edge: min_deflated_sharpe rests on the dense model, [costs] and trained_until.",
}
_FOR_CALIBRATION = {
    checks.STRETCH: "See in report.html when the errors cluster, and add rows like those to the calibration data.",
    checks.LOCAL_AGREEMENT: "Add rows like the worst-matched ones to the calibration data.",
    checks.DECISION: "One decision is being lost. Add calibration rows on which the dense model takes it.",
}


@dataclass(frozen=True)
class Refusal:
    missed: Sequence[Check]
    stressed: bool  # an engine failed on rows that were moved outwards
    passing: Sequence[str]  # the targets that passed everything
    refused: Sequence[str]  # and the others
    uneven: Sequence[str]  # those that fail on one path and pass on another
    in_16_bits: Mapping[str, str]  # for each target that runs float layers so, a clause that says it
    looks: int
    recipe: str
    searched: bool  # `auto` chose the recipe
    layers: Sequence[LayerRecord]


def advise(refusal: Refusal) -> list[str]:
    missed = refusal.missed
    too_little = any(found.name in _EVIDENCE for found in missed)
    differing = [found for found in missed if found.key and found.name not in (*_EVIDENCE, checks.SHARPE)]
    # With too little evidence, only a failure shows that the candidate differs.
    differing = [found for found in differing if found.status == "fail" or not too_little]
    advice = list(_engines(refusal))
    engine_at_fault = bool(advice)
    if missed and all(found.bounded and found.room(found.estimate) >= 0 for found in missed):
        advice.append(f"Only the bounds miss, and more rows narrow them. {_MORE_DATA}")
    if (differing or refusal.stressed) and not engine_at_fault:
        advice += _compression(refusal)
        advice += [_FOR_CALIBRATION[found.name] for found in differing if found.name in _FOR_CALIBRATION]
    advice += [_FOR_CHECK[found.name] for found in missed if found.name in _FOR_CHECK]
    if any(found.bounded for found in differing) and not too_little and not engine_at_fault:
        keys = ", ".join(dict.fromkeys(found.key for found in differing))
        advice.append(f"If you accept the difference, loosen {keys} in [gate]. The release will say so.")
    if refusal.looks > 1 and any(found.bounded for found in missed):
        advice.append("Another seed will not help: each further look at these rows meets wider bounds than the last.")
    return list(dict.fromkeys(advice))


def _engines(refusal: Refusal) -> Iterator[str]:
    for target in refusal.refused:
        if target in refusal.uneven:
            evidence = "passes on some paths and fails on others"
        elif refusal.passing and target == _FAST_TARGET and _FAST in refusal.recipe:
            alone = "".join(f" Try the recipe {recipe}." for recipe in _milder(refusal.recipe)[:1])
            yield f"The {target} engine does not pass with its fast tier, and {refusal.passing[0]} does without.{alone}"
            continue
        elif refusal.passing:
            evidence = f"does not pass, and {refusal.passing[0]} passes on the same file"
        else:
            continue
        cause = f" It {refusal.in_16_bits[target]}." if target in refusal.in_16_bits else ""
        instead = " ".join(f"--target {other}" for other in refusal.passing) or "--target"
        yield (
            f"The {target} engine {evidence}, which points at the engine and not at the compression.{cause} "
            f"Leave it out with {instead}."
        )


def _compression(refusal: Refusal) -> Iterator[str]:
    """Only what would change this candidate."""
    pruned = [layer for layer in refusal.layers if layer.pattern != "dense"]
    quantized = [layer for layer in refusal.layers if layer.precision == "int8"]
    for layers, key, kept in ((quantized, "keep_float", "in float"), (pruned, "keep_dense", "unpruned")):
        if worst := max((layer for layer in layers if layer.error), key=lambda layer: layer.error or 0, default=None):
            yield (
                f"Keep the layer with the largest error ({worst.error:.1%}) {kept}: "
                f"add {json.dumps(worst.name, ensure_ascii=False)} to [compress] {key}."
            )
    if options := _milder(refusal.recipe) + ["auto"] * bool((pruned or quantized) and not refusal.searched):
        effort = ", or a higher [compress] effort" * bool(pruned)
        yield f"Try the recipe {' or '.join(options)}{effort}."
    if not pruned and not quantized:
        for target, clause in refusal.in_16_bits.items():
            yield f"The {target} engine {clause}. Try another with --target."


def _milder(recipe: str) -> list[str]:
    main, fast, _ = recipe.partition(_FAST)
    if fast:
        return [main] * (main != _UNCOMPRESSED) + _milder(main)
    method, _, amount = recipe.removesuffix("+2:4").partition(":")
    if recipe == "2:4":
        return ["int8"]
    if recipe.endswith("+2:4"):
        return [recipe.removesuffix("+2:4"), "2:4", "int8"]
    if not amount:
        return []
    half = float(amount) / 2 if float(amount) < 1 else int(amount) // 2  # a share, or a number of rounds
    return [f"{method}:{half:g}"] * bool(half) + ["int8"]
