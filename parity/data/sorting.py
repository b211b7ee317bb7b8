"""A stable sort of any number of rows in bounded memory: a merge sort with regular sampling."""

from itertools import pairwise

import numpy as np

from sparsegate.parity.data.arrays import Array, Indices, chunks, joined

SAMPLES_IN_A_CHUNK = 1024


class Sorting:
    """Puts any array in the order of `keys`.

    Each chunk is sorted by itself. A chunk of the result then needs one consecutive range of each of those, so the
    disk is never read at random.
    """

    def __init__(self, keys: Array) -> None:
        self._chunks = list(chunks(len(keys)))
        overlapping = (keys[chunk.start : chunk.stop + 1] for chunk in self._chunks)
        self.moves_rows = any((part[1:] < part[:-1]).any() for part in overlapping)
        if not self.moves_rows:
            return
        self._within = joined(_order(keys[chunk]) for chunk in self._chunks)
        if len(self._chunks) > 1:
            keys = self._each_sorted(keys)
            self._cuts = self._find_cuts(keys)
            self._across = joined(_order(keys[self._ranges(*cuts)]) for cuts in pairwise(self._cuts))

    def ordered(self, values: Array) -> Array:
        if not self.moves_rows:
            return values
        values = self._each_sorted(values)
        if len(self._chunks) == 1:
            return values
        firsts = np.array([chunk.start for chunk in self._chunks])
        return joined(
            values[self._ranges(starts, stops)][self._across[(starts - firsts).sum() : (stops - firsts).sum()]]
            for starts, stops in pairwise(self._cuts)
        )

    def _each_sorted(self, values: Array) -> Array:
        return joined(values[chunk][self._within[chunk]] for chunk in self._chunks)

    def _find_cuts(self, keys: Array) -> Indices:
        """For each chunk of the result, where its range starts in each sorted chunk."""
        places = np.arange(0, len(keys), max(self._chunks[0].stop // SAMPLES_IN_A_CHUNK, 1))
        sample = keys[places]
        chosen = _order(sample)[[chunk.start * len(places) // len(keys) for chunk in self._chunks[1:]]]
        cuts = []
        for chunk in self._chunks:
            part = keys[chunk]
            # Equal keys go by their place, so that any number of them can be cut too.
            low, high = (chunk.start + part.searchsorted(sample[chosen], side) for side in ("left", "right"))
            cuts.append(np.r_[chunk.start, places[chosen].clip(low, high), chunk.stop])
        return np.array(cuts).T

    @staticmethod
    def _ranges(starts: Indices, stops: Indices) -> Indices:
        return np.concatenate([np.arange(start, stop) for start, stop in zip(starts, stops, strict=True)])


def _order(keys: Array) -> Indices:
    return np.argsort(keys[:], kind="stable").astype(np.int32)
