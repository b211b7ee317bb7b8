"""The verdict on every path of every engine. It is stored as parity.json."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from sparsegate.parity.errors import BadInput
from sparsegate.parity.gate.advice import Refusal, advise
from sparsegate.parity.gate.results import SEVERITY, Check, Details, Judgement, Stored, worst_status
from sparsegate.parity.records import (
    STORED,
    CandidateRecord,
    EarlierLook,
    LatencyPnl,
    LatencyRecord,
    LayerRecord,
    Status,
    StressRecord,
    TierRecord,
    TrainingRecord,
)
from sparsegate.parity.rules import Rules

VERSION = 2  # which only added to version 1


class PathResult(Stored):
    target: str
    path: str  # such as "batch 1" or "stream"
    judgement: Judgement

    @property
    def name(self) -> str:
        return f"{self.target}, {self.path}"


class Verdict(BaseModel):
    model_config = STORED

    version: int = VERSION
    status: Status
    reasons: list[str] = []
    advice: list[str] = []
    edge: str = ""  # whether the served engine, or with none the dense model, earns anything after costs
    notes: list[str] = []
    loosened: list[str] = []
    recipe: str = ""  # as the candidate was made, such as "2:4"
    looks: int = 1  # this one's place among the looks at these rows
    files_gated: int = 1  # how many those are by now
    rules: dict[str, Any] = {}
    paths: list[PathResult] = []
    skipped: dict[str, str] = {}
    walk_forward: list[PathResult] = []
    audits: list[PathResult] = []  # on rows that cannot earn a pass, but can block one
    stress: list[StressRecord] = []
    tiers: list[TierRecord] = []
    earlier: list[EarlierLook] = []
    layers: list[LayerRecord] = []
    engine_layers: dict[str, list[dict[str, Any]]] = {}
    latency: list[LatencyRecord] = []
    latency_pnl: list[LatencyPnl] = []
    candidates: list[CandidateRecord] = []
    training: list[TrainingRecord] = []
    counts: dict[str, int] = {}
    provenance: dict[str, Any] = {}
    baselines: dict[str, Any] = {}

    @property
    def worst(self) -> PathResult | None:
        """The worst of the paths whose outputs could be compared."""
        compared = [path for path in self.paths if path.judgement.details]
        return max(compared, key=lambda p: p.judgement.rank, default=None)

    @property
    def details(self) -> Details | None:
        return self.worst.judgement.details if self.worst else None

    @property
    def zone(self) -> str:
        """The data's time zone, in which all times are shown."""
        return next((path.judgement.zone for path in (*self.paths, *self.audits) if path.judgement.rows), "UTC")

    def write(self, path: Path) -> None:
        path.write_text(self.model_dump_json(indent=1) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, path: Path) -> "Verdict":
        try:
            stored = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise BadInput(f"{path} cannot be read as a verdict: {error}") from error
        if not isinstance(stored, dict) or stored.get("version") not in range(1, VERSION + 1):
            raise BadInput(f"{path} is not a verdict of version 1 to {VERSION}. If it is newer, upgrade sparsegate")
        try:
            return cls.model_validate(stored)
        except ValidationError as error:
            raise BadInput(f"{path} is damaged at {'.'.join(map(str, error.errors()[0]['loc']))}") from error


def worst_checks(paths: Sequence[PathResult]) -> list[tuple[Check, list[PathResult]]]:
    """Each check at its worst, with the paths on which it is that bad."""
    found: dict[str, list[tuple[Check, PathResult]]] = {}
    for path in sorted(paths, key=lambda path: -len(path.judgement.checks)):
        for check in path.judgement.checks:
            found.setdefault(check.name, []).append((check, path))
    worst = []
    for results in found.values():
        check = max((check for check, _ in results), key=lambda c: (SEVERITY[c.status], -c.room(c.bound)))
        worst.append((check, [path for other, path in results if other == check]))
    return worst


def conclude(paths: Sequence[PathResult], rules: Rules, **fields: Any) -> Verdict:
    """Only a pass on every path is a pass, and a failed audit, fold or stress test blocks it.

    `fields` are the verdict's other fields, and its lists are added to.
    """
    draft = Verdict(status="inconclusive", paths=list(paths), **fields)
    looks = max([draft.looks, *(path.judgement.looks for path in paths)])
    details = draft.details
    blocking = [result for result in (*draft.audits, *draft.walk_forward) if result.judgement.status == "fail"]
    stressed = [record for record in draft.stress if record.status == "fail"]
    missed = [(check, _on(where, paths)) for check, where in worst_checks(paths) if check.status != "pass"]
    missed += [(check, _on(where)) for check, where in worst_checks(blocking) if check.status == "fail"]
    missed.sort(key=lambda pair: -SEVERITY[pair[0].status])
    reasons = ["No engine ran."] * (not paths) + [check.shortfall + where for check, where in missed]
    reasons += _stress_reasons(stressed)
    status = worst_status(path.judgement.status for path in paths) if paths else "inconclusive"

    refused = {result.target for result in (*paths, *blocking) if result.judgement.status != "pass"}
    refused |= {record.target for record in stressed}
    passing = {path.target for path in paths if path.judgement.status == "pass"}
    refusal = Refusal(
        missed=[check for check, _ in missed],
        stressed=bool(stressed),
        passing=sorted(_tested_alike(draft) - refused),
        refused=sorted(refused),
        uneven=sorted(passing & {path.target for path in paths if path.judgement.status == "fail"}),
        in_16_bits=_in_16_bits(draft),
        looks=looks,
        recipe=draft.recipe,
        searched=bool(draft.candidates),
        layers=draft.layers,
    )
    sections = {"decision": rules.decision, "costs": rules.costs, "labels": rules.labels, "gate": rules.gate}
    return draft.model_copy(
        update={
            "status": "fail" if blocking or stressed else status,
            "reasons": reasons + draft.reasons,
            "advice": advise(refusal) + draft.advice,
            "edge": draft.edge or (details.edge if details else ""),
            "notes": draft.notes + _notes(draft, looks),
            "loosened": _loosened(rules, details),
            "looks": looks,
            "files_gated": max(looks, draft.files_gated),
            "rules": {name: section.model_dump(mode="json", exclude_none=True) for name, section in sections.items()},
        }
    )


def _loosened(rules: Rules, details: Details | None) -> list[str]:
    if not details:
        return rules.gate.loosened()
    named = rules.gate.loosened(details.default_margin)
    if (errors := details.position_errors) and errors.tolerance > errors.usual / 2:
        named.append(f"tolerance = {errors.tolerance} (over half of a usual position, {errors.usual:.3g})")
    return named


def _on(where: Sequence[PathResult], paths: Sequence[PathResult] = ()) -> str:
    if len(where) == len(paths):
        return ""
    return f" On {where[0].name}" + (f" and {len(where) - 1} more." if len(where) > 1 else ".")


def _stress_reasons(failed: Sequence[StressRecord]) -> list[str]:
    """The worst failure of each engine. The stress table has the rest."""
    worst = {record.target: record for record in sorted(failed, key=lambda record: -record.agreement)}
    return [
        record.reason or f"The {record.target} engine matches {record.agreement:.2%} of decisions with {record.name}."
        for record in worst.values()
    ]


def _tested_alike(verdict: Verdict) -> set[str]:
    """The targets that met every kind of test that another did not pass. A fold run on one says nothing of the rest."""
    targets = {path.target for path in verdict.paths}
    for results in (verdict.audits, verdict.walk_forward):
        if any(result.judgement.status == "fail" for result in results):
            targets &= {result.target for result in results}
    if any(record.status == "fail" for record in verdict.stress):
        targets &= {record.target for record in verdict.stress}
    return targets


def _in_16_bits(verdict: Verdict) -> dict[str, str]:
    """For each target that has any, the layers that are float in the model and that it runs in 16 bits."""
    # Half precision holds an INT8 layer's values exactly.
    quantized = sum(layer.precision == "int8" for layer in verdict.layers)
    clauses = {}
    for target, layers in verdict.engine_layers.items():
        precisions = Counter(layer.get("precision") for layer in layers)
        narrowed = {"int16": precisions["int16"], "fp16": precisions["fp16"] - max(quantized - precisions["int8"], 0)}
        if kinds := [kind for kind, count in narrowed.items() if count > 0]:
            count = sum(narrowed[kind] for kind in kinds)
            clauses[target] = f"runs {count} float layer{'s' * (count > 1)} in 16 bits ({', '.join(kinds)})"
    return clauses


def _notes(verdict: Verdict, looks: int) -> list[str]:
    notes = [f"The {target} engine {clause}." for target, clause in _in_16_bits(verdict).items()]
    if not verdict.worst or not (details := verdict.details):
        return notes
    if verdict.worst.judgement.exact:
        return [*notes, "The outputs equal the dense model's to float tolerance, so no statistics were needed."]
    if looks > 1:
        notes.append(f"This is look number {looks} at these rows, so its bounds are wider.")
    elif any(check.widened for check in verdict.worst.judgement.checks):
        notes.append("The errors come in a few bursts, so the bounds were widened.")
    if details.dense.gross == details.candidate.gross == details.default_margin == 0:
        notes.append(
            "Neither model gains or loses before costs, so that check shows nothing. "
            "See that [data] bid and ask are prices that move, and that [decision] trades on them."
        )
    return notes
