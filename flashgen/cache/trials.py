"""The trial log has one JSON line for each finished trial. A search resumes from it."""

import contextlib
import dataclasses
import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from flashgen import reading
from flashgen.cache import files
from flashgen.errors import warn

Outcome = Literal["ok", "flawed", "not compiled", "failed"]


@dataclass(frozen=True)
class Trial:
    """Holds the result of one config. It lapses if its binary or evaluator, which `key` identifies, changes."""

    config: dict[str, Any]
    key: str
    outcome: Outcome
    time_ms: float = math.inf
    reason: str = ""
    serial: str = ""  # the UUID of the GPU that timed it; empty for an estimate, and in older logs


class TrialLog:
    def __init__(self, root: Path, path: Path) -> None:
        self._root, self.path = root, path

    def read(self) -> list[Trial]:
        """Returns the trials, oldest first. It skips damaged lines, such as a last one that a kill cut short."""
        trials, excess = [], None
        for line in self.lines():
            try:
                fields = reading.parse_json(line)
                time_ms = float(fields["time_ms"]) if fields["outcome"] == "ok" else math.inf
                config, serial = dict(fields["config"]), str(fields.get("serial", ""))
                trial = Trial(config, fields["key"], fields["outcome"], time_ms, fields["reason"], serial)
                if time_ms > 0:
                    trials.append(trial)
            except reading.PastLimit as error:
                excess = str(error)
            except (ValueError, TypeError, KeyError, OverflowError):
                continue
        if excess:
            warn(f"a line of the log {self.path} is not used, because it is {excess}")
        return trials

    def lines(self) -> Iterator[bytes]:
        """Yields the lines that are not blank. A line over the size limit is truncated to one byte past the limit."""
        most = reading.MAX_TEXT_BYTES + 1
        with contextlib.suppress(OSError):
            if self.path.is_file():
                with self.path.open("rb") as file:
                    begins = True
                    while piece := file.readline(most):
                        if begins and piece.strip():
                            yield piece
                        begins = piece.endswith(b"\n")

    def append(self, *trials: Trial) -> bool:
        """Appends the trials, and returns whether the write succeeded."""
        lines = b"".join(map(_line, trials))
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a+b", buffering=0) as file:
                file.seek(max(file.tell() - 1, 0))
                cut_short = file.read(1) not in (b"", b"\n")
                rest = b"\n" * cut_short + lines
                while rest:  # a single write keeps two searches' lines apart; after a partial one, the next fails
                    rest = rest[file.write(rest) :]
                os.fsync(file.fileno())
        except OSError as error:
            files.warn_unwritable(self._root, error)
            return False
        return True


def _line(trial: Trial) -> bytes:
    fields = dataclasses.asdict(trial) | {"time_ms": trial.time_ms if trial.outcome == "ok" else None}
    return json.dumps(fields).encode() + b"\n"
