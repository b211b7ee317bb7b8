"""The gate's limits: `[gate]` in the config."""

from math import inf

from pydantic import Field

from sparsegate.parity.section import Section

BLOCKS = 30
AGREEMENT, STRETCH_AGREEMENT, ROWS = 0.95, 0.85, 3000
# Where one of these keys is unset, it has this value, eased as far as the broader limits that it refines were.
_UNSET = {"min_local_agreement": AGREEMENT, "max_output_error": 0.20, "min_stretches": 150, "min_profit_kept": 0.90}

_LOOSER_WHEN_LOWER = (
    "min_agreement",
    "min_kappa",
    "min_profit_kept",
    "min_stretch_agreement",
    "min_decision_match",
    "min_local_agreement",
    "min_rows",
    "min_stretches",
    "min_position_changes",
)
_LOOSER_WHEN_HIGHER = (
    "max_reversals",
    "pnl_standard_errors",
    "pnl_share",
    "stretch_share",
    "decision_rows",
    "max_output_error",
)


class GateSettings(Section):
    min_agreement: float = Field(default=AGREEMENT, ge=0, le=1)
    min_kappa: float = Field(default=0.90, ge=-1, le=1)
    max_reversals: float = Field(default=0.02, ge=0, le=1)
    pnl_standard_errors: float = Field(default=1.0, ge=0)
    pnl_share: float = Field(default=0.10, ge=0)
    pnl_margin: float | None = Field(default=None, ge=0)  # in currency, in place of the two above
    min_profit_kept: float | None = Field(default=None, le=1)
    min_stretch_agreement: float = Field(default=STRETCH_AGREEMENT, ge=0, le=1)
    stretch_share: float = Field(default=0.05, gt=0, le=1)
    min_decision_match: float = Field(default=0.80, ge=0, le=1)
    decision_rows: int = Field(default=50, ge=1)
    min_local_agreement: float | None = Field(default=None, ge=0, le=1)
    max_output_error: float | None = Field(default=None, ge=0)
    min_rows: int = Field(default=ROWS, ge=BLOCKS)
    min_stretches: int | None = Field(default=None, ge=0)
    min_position_changes: int = Field(default=50, ge=0)
    min_deflated_sharpe: float | None = Field(default=None, ge=0, le=1)
    prior_trials: int = Field(default=0, ge=0)
    bar_seconds: float | None = Field(default=None, ge=1e-6, le=1e8)
    periods: int = Field(default=10, ge=2, le=BLOCKS)

    @property
    def local_agreement(self) -> float:
        if self.min_local_agreement is not None:
            return self.min_local_agreement
        return min(AGREEMENT, self.min_agreement, AGREEMENT * self.min_stretch_agreement / STRETCH_AGREEMENT)

    @property
    def output_error(self) -> float:
        if self.max_output_error is not None:
            return self.max_output_error
        return _UNSET["max_output_error"] * max((1 - self.min_agreement) / (1 - AGREEMENT), 1)

    @property
    def stretches(self) -> float:
        if self.min_stretches is not None:
            return self.min_stretches
        return _UNSET["min_stretches"] * min(self.min_rows, ROWS) // ROWS

    @property
    def profit_kept(self) -> float | None:
        """None where a margin in currency says what may be lost."""
        if self.min_profit_kept is not None or self.pnl_margin is not None:
            return self.min_profit_kept
        return min(_UNSET["min_profit_kept"], 1 - self.pnl_share)

    def margin(self, pnl: float, standard_error: float) -> float:
        """How far a candidate's PnL may lie from the dense model's."""
        if self.pnl_margin is not None:
            return self.pnl_margin
        return max(self.pnl_standard_errors * standard_error, self.pnl_share * abs(pnl))

    def loosened(self, default_margin: float = -inf) -> list[str]:
        """Each limit that is looser than its default.

        The default PnL margin depends on the data. Where it is not given, any margin in currency is named.
        """
        default = _UNSET | GateSettings().model_dump(exclude_none=True)
        given = default | self.model_dump(exclude_none=True)
        keys = [key for key in _LOOSER_WHEN_LOWER if given[key] < default[key]]
        keys += [key for key in _LOOSER_WHEN_HIGHER if given[key] > default[key]]
        named = [f"{key} = {given[key]} (default {default[key]})" for key in keys]
        if self.pnl_margin is not None and self.pnl_margin > default_margin:
            usual = f"{default_margin:.4g} on these rows" if default_margin >= 0 else "set by the dense model's PnL"
            named.append(f"pnl_margin = {self.pnl_margin} (default {usual})")
        return named
