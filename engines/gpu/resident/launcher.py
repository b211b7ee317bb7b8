"""Put the resident kernel on the card, and take it off."""

import time

import numpy as np

from sparsegate.engines.cuda import card
from sparsegate.engines.cuda.session import Session, current
from sparsegate.engines.gpu.resident.mailbox import Mailbox
from sparsegate.engines.gpu.resident.plan import Launch


class Launcher:
    timeout = 2.0  # seconds to wait for an answer, or for the kernel to leave
    idle_polls = 1 << 20  # trips over the bus, each of a microsecond or two, before a kernel with no work leaves

    def __init__(self, launch: Launch, cubin: bytes, weights: bytes) -> None:
        self._launch = launch
        with card.exclusive(), current():
            self._session = session = Session()
            try:
                self._kernel = session.kernel(cubin, launch.kernel, launch.shared_memory)
                boxes = [session.pinned((words,), np.int64) for words in (launch.inputs, launch.outbox_words)]
                self._mail = session.allocate(8 * launch.mail_words)
                on_device = session.upload(np.frombuffer(weights, np.uint8))
                self._pointers = [*map(session.device_pointer, boxes), self._mail, on_device]
            except BaseException:
                session.close()
                raise
        self.mailbox = Mailbox(boxes[0], boxes[1], launch.outputs)

    def start(self) -> None:
        """Launch afresh, after whichever resident kernel is on the card has left. Needs `card.lock`."""
        card.occupy(self._leave)
        self.mailbox.reset()
        launch = self._launch
        words = [*self._pointers, self.idle_polls]
        words += [0] * (launch.parameters - len(words))
        with current():
            self._session.zero(self._mail, 8 * launch.mail_words)
            self._session.launch_together(self._kernel, launch.blocks, launch.threads, launch.shared_memory, words)

    def _leave(self) -> None:
        self.mailbox.ask_to_stop()
        deadline = time.monotonic() + self.timeout
        with current():
            while self._session.busy():
                if time.monotonic() > deadline:
                    raise TimeoutError(f"the resident kernel did not stop within {self.timeout:g} s: the GPU is busy")

    def free(self) -> None:
        """If the kernel does not stop, this raises and frees nothing, as the kernel may still write to it."""
        with card.exclusive(), current():
            self._session.close()
