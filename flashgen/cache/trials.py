"""The log of a search: one JSON line for each finished trial, from which the search resumes."""

import dataclasses
import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from flashgen.cache import files

Outcome = Literal["ok", "flawed", "not compiled", "failed"]


@dataclass(frozen=True)
class Trial:
    """What became of one config. `key` names its binary and its judge, so the trial lapses when either changes."""

    config: dict[str, Any]
    key: str
    outcome: Outcome
    time_ms: float = math.inf
    reason: str = ""
    serial: str = ""  # of the very GPU that timed it; empty for an estimate, and in older logs


class TrialLog:
    def __init__(self, root: Path, path: Path) -> None:
        self._root, self.path = root, path

    def read(self) -> list[Trial]:
        """The whole lines, oldest first. A kill can cut the last one short."""
        trials = []
        for line in (files.read(self.path) or b"").splitlines():
            try:
                fields = json.loads(line)
                time_ms = float(fields["time_ms"]) if fields["outcome"] == "ok" else math.inf
                config, serial = dict(fields["config"]), str(fields.get("serial", ""))
                trial = Trial(config, fields["key"], fields["outcome"], time_ms, fields["reason"], serial)
                if time_ms > 0:
                    trials.append(trial)
            except (ValueError, TypeError, KeyError, OverflowError):
                continue
        return trials

    def append(self, *trials: Trial) -> bool:
        """Whether the disk took them."""
        lines = b"".join(map(_line, trials))
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a+b", buffering=0) as file:
                file.seek(max(file.tell() - 1, 0))
                cut_short = file.read(1) not in (b"", b"\n")
                file.write(b"\n" * cut_short + lines)  # one write, so that two searches never mix their lines
                os.fsync(file.fileno())
        except OSError as error:
            files.warn_unwritable(self._root, error)
            return False
        return True


def _line(trial: Trial) -> bytes:
    fields = dataclasses.asdict(trial) | {"time_ms": trial.time_ms if trial.outcome == "ok" else None}
    return json.dumps(fields).encode() + b"\n"
