"""The verdict on every path of every engine. It is stored as parity.json."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from sparsegate.parity.errors import BadInput
from sparsegate.parity.gate.advice import advise
from sparsegate.parity.gate.results import SEVERITY, Check, Judgement, Stored, worst_status
from sparsegate.parity.records import (
    STORED,
    CandidateRecord,
    EarlierLook,
    LatencyRecord,
    LayerRecord,
    Status,
    StressRecord,
    TierRecord,
    TrainingRecord,
)
from sparsegate.parity.rules import Rules

VERSION = 1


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
    edge: str = ""  # whether the dense model earns anything after costs
    notes: list[str] = []
    loosened: list[str] = []
    looks: int = 1  # this file's place among those gated on these rows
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
    candidates: list[CandidateRecord] = []
    training: list[TrainingRecord] = []
    counts: dict[str, int] = {}
    provenance: dict[str, Any] = {}
    baselines: dict[str, Any] = {}

    @property
    def worst(self) -> PathResult | None:
        """The worst of the paths whose outputs could be compared."""
        compared = [path for path in self.paths if path.judgement.details]
        return max(compared, key=lambda p: (SEVERITY[p.judgement.status], -p.judgement.agreement), default=None)

    def write(self, path: Path) -> None:
        path.write_text(self.model_dump_json(indent=1) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, path: Path) -> "Verdict":
        try:
            stored = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise BadInput(f"{path} cannot be read as a verdict: {error}") from error
        if not isinstance(stored, dict) or stored.get("version") != VERSION:
            raise BadInput(f"{path} is not a verdict of version {VERSION}. If it is newer, upgrade sparsegate")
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
    """Only a pass on every path is a pass. `fields` are the verdict's other fields, and its lists are added to."""
    draft = Verdict(status="inconclusive", paths=list(paths), **fields)
    looks = max([draft.looks, *(path.judgement.looks for path in paths)])
    details = draft.worst.judgement.details if draft.worst else None
    missed = [(check, where) for check, where in worst_checks(paths) if check.status != "pass"]
    missed.sort(key=lambda pair: -SEVERITY[pair[0].status])
    reasons = [check.shortfall + _on(where, paths) for check, where in missed] if paths else ["No engine ran."]
    passing = {path.target for path in paths if path.judgement.status == "pass"}
    uneven = sorted(passing & {path.target for path in paths if path.judgement.status == "fail"})
    loosened = rules.gate.loosened(details.default_margin) if details else rules.gate.loosened()
    sections = {"decision": rules.decision, "costs": rules.costs, "labels": rules.labels, "gate": rules.gate}
    return draft.model_copy(
        update={
            "status": worst_status(path.judgement.status for path in paths) if paths else "inconclusive",
            "reasons": reasons + draft.reasons,
            "advice": advise([check for check, _ in missed], uneven, looks) + draft.advice,
            "edge": details.edge if details else "",
            "notes": draft.notes + _notes(draft, looks),
            "loosened": loosened,
            "looks": looks,
            "files_gated": max(looks, draft.files_gated),
            "rules": {name: section.model_dump(mode="json", exclude_none=True) for name, section in sections.items()},
        }
    )


def _on(where: Sequence[PathResult], paths: Sequence[PathResult]) -> str:
    if len(where) == len(paths):
        return ""
    return f" On {where[0].name}" + (f" and {len(where) - 1} more." if len(where) > 1 else ".")


def _notes(verdict: Verdict, looks: int) -> list[str]:
    notes = []
    if looks > 1:
        notes.append(f"This is distinct file number {looks} to be gated on these rows, so its bounds are wider.")
    elif verdict.worst and any(check.widened for check in verdict.worst.judgement.checks):
        notes.append("The errors come in a few bursts, so the bounds were widened.")
    details = verdict.worst.judgement.details if verdict.worst else None
    if details and details.dense.gross == details.candidate.gross == details.default_margin == 0:
        notes.append(
            "Neither model gains or loses before costs, so that check shows nothing. "
            "See that [data] bid and ask are prices that move, and that [decision] trades on them."
        )
    if missed := [fold for fold in verdict.walk_forward if fold.judgement.status != "pass"]:
        notes.append(
            f"Compressed afresh on rolling windows, {len(missed)} of {len(verdict.walk_forward)} did not pass."
        )
    return notes
