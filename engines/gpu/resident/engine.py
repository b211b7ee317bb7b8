"""Serve from the resident kernel: one request for each row."""

import os
import time
import weakref

import numpy as np

from sparsegate.engines.cuda import card
from sparsegate.engines.engine import Engine, Floats, LayerRun, Options, non_finite
from sparsegate.engines.errors import BadFeatures
from sparsegate.engines.gpu.resident.launcher import Launcher
from sparsegate.engines.gpu.resident.mailbox import DECLINED, DONE, GONE, NOT_FINITE
from sparsegate.engines.tiered import TieredEngine
from sparsegate.engines.tiers import ProvenRange


class ResidentEngine(TieredEngine):
    target = "resident"

    def __init__(
        self, launcher: Launcher, input_shape: tuple[int, ...], runs: list[LayerRun], options: Options
    ) -> None:
        super().__init__(input_shape, launcher.mailbox.outputs, options)
        self.launcher, self._runs = launcher, runs
        self._free = weakref.finalize(self, launcher.free)
        self._free.atexit = False  # a daemon thread may still be calling. `card` stops the kernel at exit
        self._send = launcher.mailbox.sender(input_shape)
        self._send_row = launcher.mailbox.sender(input_shape, most_rows=1)
        # False from before a request is sent until it is answered. If a call dies in between, the kernel may still
        # answer that request under the number that the next would take, so the next call launches afresh.
        self._settled = False
        _open.add(self)

    def hand_over_to(self, later_tiers: Engine, proven_range: ProvenRange) -> None:
        super().hand_over_to(later_tiers, proven_range)
        self._send_row = self.launcher.mailbox.sender(self.input_shape, most_rows=1, only=(proven_range, self.options))

    def __call__(self, features: Floats, out: Floats | None = None) -> Floats:
        # A request takes a few microseconds, so native code tests a single row and its answer, and makes the array.
        # Whatever it declines or finds wrong takes the general route.
        with card.lock:
            if self._settled:
                self._settled = False
                answer = self._send_row(features, out)
                if answer.__class__ is not int:
                    self._settled = True
                    self.count(len(answer))
                    return answer  # type: ignore[no-any-return]
                if answer > DECLINED:
                    features, out = self.checked(features, out)
                    answer = self._persist(features, out, answer)
                self._settled = True
                if answer == DONE and out is not None:
                    self.count(len(out))
                    return out
        return super().__call__(features, out)

    def run(self, features: Floats, out: Floats) -> None:
        out = np.asarray(out)
        with card.lock:
            if not self._free.alive:
                raise ValueError("the resident engine is closed, or was loaded before this process forked")
            settled, self._settled = self._settled, False
            if not settled:
                self.launcher.start()
            status = self._persist(features, out, self._send(features, out))
            self._settled = True
        if status == NOT_FINITE:
            raise non_finite(features)
        if status == DECLINED:
            raise BadFeatures("`run` takes contiguous float32 arrays of the engine's shapes")

    def _persist(self, features: Floats, out: Floats, status: int) -> int:
        """Go on with a batch whose last send ended in `status`, for as long as answers keep coming."""
        launcher = self.launcher
        deadline = time.monotonic() + launcher.timeout
        try:
            while status > DECLINED:
                if done := launcher.mailbox.take_rows_done():
                    features, out, deadline = features[done:], out[done:], time.monotonic() + launcher.timeout
                if time.monotonic() > deadline:
                    raise TimeoutError(f"the resident kernel gave no answer within {launcher.timeout:g} s")
                if status == GONE:
                    launcher.start()
                status = self._send(features, out)
                if status in (NOT_FINITE, DECLINED):  # with a request still open, so it must not settle
                    raise BadFeatures("the features or `out` were changed while the engine was reading them")
        except BaseException:
            launcher.mailbox.ask_to_stop()
            raise
        return status

    def layers(self) -> list[LayerRun]:
        return self._runs

    def path_sizes(self) -> tuple[int, ...]:
        return (1, 37)

    def free(self) -> None:
        with card.lock:
            self._settled = False
            self._free()


_open: weakref.WeakSet[ResidentEngine] = weakref.WeakSet()


def _disown() -> None:
    """A forked child must not write to its parent's mailbox."""
    for engine in _open:
        engine._settled = False
        engine._free.detach()


os.register_at_fork(after_in_child=_disown)
