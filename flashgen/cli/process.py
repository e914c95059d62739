"""What the command does once for its whole process: the standard streams, and the signals that end it."""

import contextlib
import io
import os
import signal
import sys
import time
from collections.abc import Iterator
from typing import Any

REPEAT_SECONDS = 2.0


class _Notes(io.FileIO):
    """A note that cannot be shown, as after the terminal has gone, must not stop the work or its clean-up."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


@contextlib.contextmanager
def standard_streams() -> Iterator[None]:
    """A closed stream acts as the null device, and a character that a stream cannot encode is escaped."""
    # A closed descriptor's number would go to the next cache file or pipe, and so would whatever a library prints.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdout = _reopened(io.FileIO(1, "w", closefd=False), sys.stdout)
    sys.stderr = _reopened(_Notes(2, "w", closefd=False), sys.stderr)
    try:
        yield
    finally:
        try:
            sys.stdout.flush()
        except OSError:  # the command has failed already, and Python would try the same bytes again as it exits
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def _reopened(file: io.FileIO, stream: Any) -> io.TextIOWrapper:
    """It has a buffer even under PYTHONUNBUFFERED, because without one Python takes a short write for a whole one."""
    return io.TextIOWrapper(
        io.BufferedWriter(file),
        encoding=stream and stream.encoding,
        errors="backslashreplace",
        line_buffering=stream is None or stream.line_buffering or stream.write_through,
    )


@contextlib.contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """SIGTERM and SIGHUP raise KeyboardInterrupt, so they clean up as Ctrl-C does. The exit status is then 128 plus
    the signal's number. One that the parent ignores, as `nohup` does, stays ignored."""
    received, last = 0, -REPEAT_SECONDS

    def interrupt(number: int, frame: object) -> None:
        nonlocal received, last
        # `timeout` and a closing terminal send theirs twice, and the second must not cut the clean-up short.
        if not received or time.monotonic() - last >= REPEAT_SECONDS:
            received, last = number, time.monotonic()
            raise KeyboardInterrupt

    ending = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]
    handled = [number for number in ending if signal.getsignal(number) == signal.SIG_DFL]
    try:
        for number in handled:
            signal.signal(number, interrupt)
        yield
    finally:
        for number in handled:
            signal.signal(number, signal.SIG_DFL)
        if received:
            sys.exit(128 + received)
