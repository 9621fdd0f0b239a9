"""SIGTERM, SIGUSR1 and Ctrl-C: they end a command cleanly, and training checkpoints first."""

import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_ECHO_SECONDS = 2


class Interrupted(BaseException):
    def __init__(self, number: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}. Run the same command to go on.")
        self.exit_code = 128 + number


@contextmanager
def preserved() -> Iterator[None]:
    """Puts the handlers back on exit. `ray.init` replaces that of SIGTERM."""
    before = {number: signal.getsignal(number) for number in _SIGNALS}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


@contextmanager
def _handled_by(handler: Callable[[int, Any], None]) -> Iterator[None]:
    with preserved():
        for number in _SIGNALS:
            signal.signal(number, handler)
        yield


@contextmanager
def blocked() -> Iterator[None]:
    """A program started within it, and its children, never get these signals, whatever their handlers."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def ignored() -> AbstractContextManager[None]:
    return _handled_by(lambda *_: None)


@contextmanager
def unwrapped() -> Iterator[None]:
    """Ray turns what a signal's handler raises within `ray.wait` or `ray.get` into a SystemError."""
    try:
        yield
    except SystemError as error:
        if isinstance(error.__cause__, Interrupted):
            raise error.__cause__ from None
        raise


@contextmanager
def interrupt_at_once() -> Iterator[None]:
    raised_at = -math.inf

    def handler(number: int, _: Any) -> None:
        nonlocal raised_at
        # A scheduler's signal can come twice, directly and through a script. The second must not cut the
        # clean-up short.
        if number == signal.SIGINT or time.monotonic() - raised_at > _ECHO_SECONDS:
            raised_at = time.monotonic()
            raise Interrupted(number)

    with _handled_by(handler), unwrapped():
        yield


@contextmanager
def interrupt_later() -> Iterator[Callable[[], bool]]:
    """Yields whether a signal has come, and raises it on exit. A second Ctrl-C does not wait."""
    received: list[int] = []

    def handler(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise Interrupted(number)
        received.append(number)

    with _handled_by(handler), unwrapped():
        yield lambda: bool(received)
    if received:
        raise Interrupted(received[0])
