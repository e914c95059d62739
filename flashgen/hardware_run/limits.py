"""Defines a stage's outcomes, and stops a stage at its time limit without losing the tracebacks."""

import contextlib
import enum
import os
import signal
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any


class Outcome(enum.IntEnum):
    """Lists the exit statuses of a stage, from the best to the worst."""

    PASSED = 0
    UNFINISHED = 10
    TOOL_MISSING = 11
    TIMED_OUT = 12
    FAILED = 13

    @property
    def words(self) -> str:
        return self.name.lower().replace("_", " ")


def worst(outcomes: Iterable[Outcome]) -> Outcome:
    return max(outcomes, default=Outcome.PASSED)


class OutOfTime(BaseException):
    """The time limit has passed. It unwinds like Ctrl-C, which every search and worker handles."""


@contextlib.contextmanager
def until(seconds: float) -> Iterator[None]:
    """Abandons the `with` block after this many seconds."""

    def on_alarm(number: int, frame: object) -> None:
        raise OutOfTime

    signal.signal(signal.SIGALRM, on_alarm)
    signal.setitimer(signal.ITIMER_REAL, max(seconds, 0.001))  # 0 would mean never
    try:
        yield
    except OutOfTime:
        print("Out of time, so the rest was not done.")
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def run_limited(command: Sequence[str | Path], seconds: float, grace: float, **options: Any) -> int | None:
    """Runs a command, and returns its exit status, or None if it ran out of time.

    Its whole process group then gets SIGINT, and has `grace` more seconds to print its tracebacks before SIGKILL.
    """
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True, **options)
    try:
        return child.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        for number, wait_seconds in (signal.SIGINT, grace), (signal.SIGKILL, 1):
            # A process that is stuck in the driver cannot die.
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(child.pid, number)
                child.wait(wait_seconds)
