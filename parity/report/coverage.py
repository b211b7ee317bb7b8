"""What a verdict covers beyond the gate rows' averages: as tables, and in a line each for a small screen."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime

from sparsegate.parity.data.timeline import between, clock
from sparsegate.parity.gate.results import SEVERITY, Judgement, figure
from sparsegate.parity.records import TierRecord
from sparsegate.parity.report.render import Table
from sparsegate.parity.report.tables import MISSING, path_results
from sparsegate.parity.verdict import PathResult, Verdict

FIRST_MINUTES, PART_MINUTES = 5, 30
EARLIER_LINES = 3


def tables(verdict: Verdict) -> list[Table]:
    audits = path_results("Audits", verdict.audits, "These rows cannot earn a pass, but a failure on them blocks one.")
    folds = path_results("Walk-forward", verdict.walk_forward, "A fold blocks a pass only if it fails.")
    return [
        table
        for table in (positions(verdict), audits, folds, stress(verdict), tiers(verdict), time_of_day(verdict))
        if table
    ]


def summary(verdict: Verdict) -> list[tuple[str, str]]:
    """A label and a line for each of the tables."""
    lines = [
        (positions(verdict).title, "; ".join(f"{name.lower()} {value}" for name, value in _position_facts(verdict))),
        ("Audits", _each_at_its_worst(verdict.audits)),
        ("Folds", _each_at_its_worst(verdict.walk_forward)),
        ("Stress", _stress_line(verdict)),
        ("Tiers", "; ".join(map(_tier_line, verdict.tiers))),
        ("By time", _time_line(verdict)),
        ("Earlier", _earlier_line(verdict)),
    ]
    return [(label, f"{line}.") for label, line in lines if line]


def positions(verdict: Verdict) -> Table:
    """What agreement by row does not show of baskets and of continuous positions."""
    name = "Baskets" if verdict.details and verdict.details.baskets else "Sizes"
    return Table(name, [], [list(fact) for fact in _position_facts(verdict)], (0, 1))


def _position_facts(verdict: Verdict) -> Iterator[tuple[str, str]]:
    if not (details := verdict.details):
        return
    if baskets := details.baskets:
        yield "Overlap", f"{baskets.overlap:.2%}, at worst {baskets.least_overlap:.0%}"
        yield "Differing", f"{baskets.differing:.1%} of {baskets.baskets:,} baskets of {baskets.size:.3g} symbols"
        if baskets.rank_correlation is not None:
            yield "Rank correlation", f"{baskets.rank_correlation:.4f}, at worst {baskets.least_rank_correlation:.4f}"
    if errors := details.position_errors:
        yield "Difference", f"{errors.mean:.3g} on average, at most {errors.most:.3g}"
        yield "Tolerance", f"{errors.tolerance:g}, on a usual position of {errors.usual:.3g}"
        yield "Decisions", f"counted in bands of {errors.band:g}"


def stress(verdict: Verdict) -> Table:
    rows = [
        [
            record.name,
            record.target,
            f"{record.rows:,}",
            *(figure(share, "share") for share in (record.agreement, record.handed_over)),
            record.status,
        ]
        for record in verdict.stress
    ]
    header = ["Test", "Engine", "Rows", "Agreement", "Handed over", "Result"]
    return Table(
        "Stress", header, rows, (0, 1, 5), "Real rows, moved outwards. The dense tier answers those handed over."
    )


def tiers(verdict: Verdict) -> Table:
    rows = [
        [
            tier.name,
            *(figure(share, "share") for share in (tier.share, tier.gate_share)),
            *(MISSING if value is None else f"{value:,.1f}" for value in (tier.radius, tier.reach)),
            MISSING if tier.margin is None else f"{tier.margin:.3g}",
        ]
        for tier in verdict.tiers
    ]
    header = ["Tier", "Of all rows", "Of gate rows", "Range: root mean square", "Range: one feature", "Margin"]
    caption = (
        "A range is in standard deviations from the mean of the rows that set it. The last tier has none. A fast tier "
        "also hands over outputs that lie within its margin of another decision."
    )
    return Table("Tiers", header, rows, caption=caption)


def time_of_day(verdict: Verdict) -> Table:
    parts = _parts_of_day(verdict)
    rows = [[name, f"{count:,}", figure(agreement, "share")] for name, count, agreement in parts]
    caption = "Over all days, on the gate rows" + " and the audited rows" * bool(verdict.audits) + "."
    return Table("By time of day", [verdict.zone, "Rows", "Agreement"], rows, caption=caption)


def earlier(verdict: Verdict) -> Table:
    rows = [
        [
            clock(int(datetime.fromisoformat(look.at).timestamp()) * 10**9, verdict.zone),
            look.onnx_sha256[:12],
            between(*look.time_range, verdict.zone),
            look.differs,
            look.status or "no verdict",
        ]
        for look in verdict.earlier
    ]
    header = [f"When, {verdict.zone}", "File", "Rows", "Differs by", "Result"]
    return Table("Earlier verdicts", header, rows, range(5), "Each is a look at these rows, and widens the bounds.")


def _each_at_its_worst(results: Sequence[PathResult]) -> str:
    worst: dict[str, Judgement] = {}
    for result in results:
        worst[result.path] = max(worst.get(result.path, result.judgement), result.judgement, key=lambda j: j.rank)
    return "; ".join(
        name + f" {found.agreement:.2%}" * bool(found.rows) + f" ({found.status})" * (found.status != "pass")
        for name, found in worst.items()
    )


def _stress_line(verdict: Verdict) -> str:
    if not verdict.stress:
        return ""
    worst = max(verdict.stress, key=lambda record: (SEVERITY[record.status], -record.agreement))
    failed = sum(record.status == "fail" for record in verdict.stress)
    return f"{failed} of {len(verdict.stress)} tests fail; worst {worst.agreement:.2%} ({worst.target}, {worst.name})"


def _tier_line(tier: TierRecord) -> str:
    limits = ((tier.radius, "root mean square"), (tier.reach, "one feature"))
    proven = " and ".join(f"{value:,.1f} σ ({name})" for value, name in limits if value is not None)
    return f"{tier.name} answers {tier.share:.2%} of rows" + f", proven to {proven}" * bool(proven)


def _time_line(verdict: Verdict) -> str:
    if not (parts := _parts_of_day(verdict)):
        return ""
    first, lowest = parts[0], min(parts, key=lambda part: part[2])
    said = [f"{part[2]:.2%} from {part[0]}" for part in (first, lowest)]
    return (f"lowest {said[0]}" if lowest is first else f"{said[0]}; lowest {said[1]}") + f" {verdict.zone}"


def _earlier_line(verdict: Verdict) -> str:
    latest = [f"{look.status or 'no verdict'} ({look.differs})" for look in verdict.earlier[-EARLIER_LINES:]]
    older = len(verdict.earlier) - len(latest)
    return "; ".join([f"{older} older"] * bool(older) + latest)


def _parts_of_day(verdict: Verdict) -> list[tuple[str, int, float]]:
    """The name, rows and agreement of the day's first minutes and of each half hour after them."""
    # Each set of rows counts once, on its worst path.
    judged = sorted((result.judgement for result in (*verdict.paths, *verdict.audits)), key=lambda j: j.rank)
    counts = {(found.time_range, found.rows): found.time_of_day for found in judged if found.time_of_day}.values()
    opening = min((day.minute[0] for day in counts), default=0)
    rows, wrong = Counter[tuple[int, int]](), Counter[tuple[int, int]]()
    for day in counts:
        for minute, count, errors in zip(day.minute, day.rows, day.wrong, strict=True):
            start = minute - minute % PART_MINUTES
            part = max(start, opening + FIRST_MINUTES), start + PART_MINUTES
            part = (opening, opening + FIRST_MINUTES) if minute == opening else part
            rows[part] += count
            wrong[part] += errors
    return [
        (" to ".join(f"{minute // 60:02}:{minute % 60:02}" for minute in part), count, 1 - wrong[part] / count)
        for part, count in sorted(rows.items())
    ]
