"""The names of the gate's checks, and how a figure is held against its limit."""

from sparsegate.parity.gate.bounds import Interval
from sparsegate.parity.gate.results import Check, Side, Unit
from sparsegate.parity.records import Status

AGREEMENT = "Decision agreement"
KAPPA = "Cohen's kappa"
REVERSALS = "Reversals"
GROSS = "PnL delta before costs"
NET = "PnL delta after costs"
PROFIT = "Profit kept"
STRETCH = "Worst stretch"
DECISION = "Worst-matched decision"
LOCAL_AGREEMENT = "Worst local agreement"
OVERLAP = "Basket overlap"
BASKET_STRETCH = "Worst stretch of baskets"
WORST_BASKET = "Worst basket"
LOCAL_OVERLAP = "Worst local overlap"
OUTPUT_ERROR = "Output error"
LOCAL_OUTPUTS = "Worst local output error"
EXACT = "Largest output error"
OUTPUTS = "Unusable outputs"
ROWS = "Gate rows"
STRETCHES = "Independent stretches"
CHANGES = "Position changes"
BASKETS = "Baskets"
HOLDINGS = "Independent holdings"
SHARPE = "Deflated Sharpe ratio"


def check(
    name: str,
    key: str,
    unit: Unit,
    value: Interval | float,
    side: Side,
    limit: float,
    *,
    detail: str = "",
    may_fail: bool = True,
) -> Check:
    """Pass when all of `value` is inside the limit, fail when all of it is outside, and otherwise do not conclude."""
    bounded = isinstance(value, Interval)
    interval = value if isinstance(value, Interval) else Interval(value, value, value)
    found = Check(
        name=name, key=key, unit=unit, side=side, limit=limit, bounded=bounded, detail=detail, **interval._asdict()
    )
    # Binary rounding must not refuse a figure that equals its limit.
    rounding = 1e-12 * abs(limit)
    if found.room(found.bound) >= -rounding:
        return found
    nearest = {"at least": found.high, "at most": found.low, "within": min(max(0, found.low), found.high)}[side]
    status: Status = "fail" if may_fail and found.room(nearest) < -rounding else "inconclusive"
    return found.model_copy(update={"status": status, "shortfall": _shortfall(found)})


def blocking(found: Check, may_fail: bool) -> Check:
    """The same check on rows that need not prove anything: what does not fail, passes."""
    return (
        found if may_fail and found.status == "fail" else found.model_copy(update={"status": "pass", "shortfall": ""})
    )


def _shortfall(found: Check) -> str:
    def miss(value: float) -> str:
        gap = -found.room(value)
        if found.unit == "share":
            return f"{100 * gap:.3g} points"
        return f"{gap:.3g}" if found.unit == "number" else found.text(gap)

    said = f"{found.name}: {found.text(found.estimate)}" + (f" ({found.detail})" if found.detail else "")
    if found.room(found.estimate) < 0:
        return f"{said} misses the limit of {found.limit_text} by {miss(found.estimate)}."
    return (
        f"{said} meets the limit of {found.limit_text}, "
        f"but its bound, {found.text(found.bound)}, misses it by {miss(found.bound)}."
    )
