"""What to try after a refusal."""

from collections.abc import Sequence

from sparsegate.parity.gate import checks
from sparsegate.parity.gate.results import Check

_CLOSER = (
    "Try a milder recipe (2:4 is milder than structured, and int8 the mildest), the recipe auto, or a larger "
    "recovery budget in [compress]."
)
_MORE_DATA = "Bring more data from after trained_until: more days or more symbols."
_FOR_CHECK = {
    checks.OUTPUTS: "No limit allows unusable outputs. Fix the model, or leave the engine out with --target.",
    checks.ROWS: _MORE_DATA,
    checks.CHANGES: "The dense model hardly trades here. Check [decision], or bring data on which it trades.",
    checks.STRETCH: "See in report.html when the errors cluster, and add rows like those to the calibration data.",
    checks.DECISION: "One decision is being lost. Add calibration rows on which the dense model takes it.",
    checks.SHARPE: "Compression adds no edge: look at the dense model and [costs] to reach min_deflated_sharpe.",
}


def advise(missed: Sequence[Check], uneven_targets: Sequence[str], looks: int) -> list[str]:
    """`uneven_targets` are those that fail on one path and pass on another."""
    advice = [
        f"The {target} engine passes on some paths and fails on others, which points at the engine and not at the "
        "compression. Leave it out with --target."
        for target in uneven_targets
    ]
    too_little = any(found.name in (checks.ROWS, checks.CHANGES) for found in missed)
    if missed and all(found.bounded and found.room(found.estimate) >= 0 for found in missed):
        advice.append(f"Only the bounds miss, and more rows narrow them. {_MORE_DATA}")
    for found in missed:
        if found.key and found.name not in (checks.ROWS, checks.CHANGES, checks.SHARPE) and not too_little:
            advice.append(_CLOSER)
        if found.name in _FOR_CHECK:
            advice.append(_FOR_CHECK[found.name])
    if any(found.bounded for found in missed) and not too_little:
        keys = ", ".join(dict.fromkeys(found.key for found in missed if found.key))
        advice.append(f"If you accept the difference, loosen {keys} in [gate]. The release will say so.")
    if looks > 1 and any(found.bounded for found in missed):
        advice.append("Another seed will not help: each new file on these rows meets wider bounds than the last.")
    return list(dict.fromkeys(advice))
