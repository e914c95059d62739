"""Sets up the command's standard streams and signal handlers, once for the whole process."""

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
    """Ignores errors on stderr, so that a closed terminal does not stop the work or its clean-up."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


@contextlib.contextmanager
def standard_streams() -> Iterator[None]:
    """Makes a closed stream act as the null device, and escapes characters that a stream cannot encode."""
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
    """Returns a buffered text stream, even under PYTHONUNBUFFERED, where Python would not notice a partial write."""
    return io.TextIOWrapper(
        io.BufferedWriter(file),
        encoding=stream and stream.encoding,
        errors="backslashreplace",
        line_buffering=stream is None or stream.line_buffering or stream.write_through,
    )


@contextlib.contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Makes SIGTERM and SIGHUP raise KeyboardInterrupt, so that they clean up as Ctrl-C does.

    The exit status is then 128 plus the signal's number. A signal that the parent ignores, as `nohup` does, stays
    ignored.
    """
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
