"""Defers Ctrl-C while stopping would leave the model, or the pipes to the envs, in an inconsistent state."""

import signal
import threading
import time
from collections.abc import Callable
from types import FrameType

#: A further Ctrl-C after this long is not deferred, so that user code that hangs can be stopped.
FORCE_AFTER_SECONDS = 1.0


class InterruptGuard:
    """Wraps the SIGINT handler for a whole call of ``learn``, since installing one costs as much as an update."""

    def __init__(self) -> None:
        self.is_deferring = False
        #: The ``time.monotonic()`` at which a deferred interrupt arrived.
        self.pending_since: float | None = None
        self._handler: Callable | None = None

    def install(self) -> None:
        """Wrap the present handler. Only the main thread receives signals."""
        handler = signal.getsignal(signal.SIGINT)
        if threading.current_thread() is threading.main_thread() and callable(handler) and handler != self._handle:
            self._handler = handler
            signal.signal(signal.SIGINT, self._handle)

    def uninstall(self) -> None:
        if self._handler is not None and signal.getsignal(signal.SIGINT) == self._handle:
            signal.signal(signal.SIGINT, self._handler)
        self.is_deferring = False  # A handler that a callback has installed may still call this one.

    def deliver_pending(self) -> None:
        """Run the wrapped handler, which by default raises ``KeyboardInterrupt``, if an interrupt was deferred."""
        if self.pending_since is not None and self._handler is not None:
            self.pending_since = None
            self._handler(signal.SIGINT, None)

    def _handle(self, signal_number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        if self.pending_since is None:
            self.pending_since = now
        if not self.is_deferring or now - self.pending_since >= FORCE_AFTER_SECONDS:
            self.deliver_pending()
