"""What an open model and a stream keep in memory. Only the library's own code reads it, so it is no part of the ABI."""

from sparsegate.engines.cpu.ir import I64, POINTER, Index, Value, round_up
from sparsegate.engines.cpu.kernels.rows import LINE


class Record:
    """64-bit fields: pointers, integers, and then one integer for each tier."""

    POINTERS: tuple[str, ...] = ()
    INTEGERS: tuple[str, ...] = ()

    def __init__(self, start: Value) -> None:
        self.start, self._names = start, (*self.POINTERS, *self.INTEGERS)

    def __getitem__(self, name: str) -> Value:
        return self.start.at(8 * self._names.index(name)).load(POINTER if name in self.POINTERS else I64)

    def __setitem__(self, name: str, value: Index) -> None:
        self.start.at(8 * self._names.index(name)).store(value)

    def of_tier(self, tier: Index) -> Value:
        """A pointer."""
        return self.start.at((tier + len(self._names)) * 8)

    @classmethod
    def size(cls, tiers: int) -> int:
        return round_up(8 * (len(cls.POINTERS) + len(cls.INTEGERS) + tiers), LINE)


class OpenModel(Record):
    """It begins one mapping, which also holds the slots and the copied weights."""

    POINTERS = "run", "push", "prepare", "tier_of", "decide", "weights", "slots", "path"
    INTEGERS = "slot_count", "slot_bytes", "stream_bytes", "mapped_bytes"

    def slot(self, number: Value) -> "Slot":
        return Slot(self["slots"].at(number * self["slot_bytes"]))


class Slot(Record):
    """Heads the working memory of one call. Its holder counts each tier's samples here, so threads share no counter."""

    INTEGERS = ("busy",)


class Stream(Record):
    """For each tier, it notes the first tick whose window holds no row beyond that tier's range."""

    POINTERS = ("model",)
    # `spoiled_until` is the first tick whose cache cannot hold what a quantizer made of a NaN, or a bad index.
    INTEGERS = "mapped_bytes", "tick", "spoiled_until", "prepared_until", "shifts"
