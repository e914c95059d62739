"""Reconstructs each search from its record, its trial log, or both."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from flashgen.cache import Cache, Trial, TrialLog, Winner, files
from flashgen.cache.winners import Origin
from flashgen.errors import warn
from flashgen.kernels import describe
from flashgen.scalars import counted

_ORIGINS: dict[str, Origin] = {"hardware": "measured", "emulator": "estimated"}


@dataclass(frozen=True)
class History:
    title: str
    gpu: str
    origin: Origin
    paths: list[Path]
    winner: Winner | None = None
    shipped: bool = False
    trials: list[Trial] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def timed(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.outcome == "ok"]

    @property
    def leading_family(self) -> list[Trial]:
        """Returns the timed trials of the fastest trial's family, as knobs' effects do not carry across families."""
        fastest = min(self.timed, key=lambda trial: trial.time_ms, default=None)
        return [trial for trial in self.timed if fastest and trial.config.get("family") == fastest.config.get("family")]

    @property
    def rejected(self) -> list[tuple[int, Trial]]:
        """Returns the rejected trials, each with its number, counted from 1."""
        return [(number, trial) for number, trial in enumerate(self.trials, 1) if trial.outcome != "ok"]


def label(config: Mapping[str, object]) -> str:
    """Returns a config as text, even if the log omits its family."""
    return describe({"family": "", **config}).strip()


def histories(cache: Cache, records: Sequence[tuple[Path, Winner]], wanted: Callable[[Path], bool]) -> list[History]:
    """Returns the histories of the records, and then those of the `wanted` logs that have no record."""
    logs = dict.fromkeys(files.listing(cache.path / "trials", "*/*.jsonl"))
    executors = {origin: executor for executor, origin in _ORIGINS.items()}
    found, claimed = [], set()
    for path, winner in records:
        log, own = cache.trial_log(winner.problem, winner.gpu, executors[winner.origin]), cache.owns(path)
        logged = own and log.path in logs
        trials, notes = _read(log) if logged else ([], [])
        if trials and len(trials) != winner.trials:
            notes.append(
                f"The record was made after {counted(winner.trials, 'trial')}, and the log now holds {len(trials)}."
            )
        paths = [path, log.path] if logged else [path]
        title = str(winner.problem)
        found.append(History(title, winner.gpu.name, winner.origin, paths, winner, not own, trials, notes))
        claimed.update(paths)
    for path in logs:
        if path not in claimed and wanted(path):
            name, _, executor = path.stem.rpartition(".")
            if executor in _ORIGINS:
                trials, notes = _read(TrialLog(cache.path, path))
                found.append(History(name, path.parent.name, _ORIGINS[executor], [path], trials=trials, notes=notes))
            else:
                warn(f"the log {path} is left out, because its name does not say whether it was measured")
    return found


def _read(log: TrialLog) -> tuple[list[Trial], list[str]]:
    """Returns each config's last trial in the latest search, in trial order, and notes on what was left out.

    A search never repeats a config. If one reappears under another key, or from another GPU, the trials before it had
    lapsed. If it reappears under the same key, it is a finalist that failed the correctness check.
    """
    lines = [trial for trial in log.read() if trial.outcome != "ok" or trial.time_ms < math.inf]
    latest: dict[str, Trial] = {}
    lapsed = 0
    for trial in lines:
        before = latest.get(label(trial.config), trial)
        if before.key != trial.key or len({before.serial, trial.serial} - {""}) > 1:
            lapsed += len(latest)
            latest = {}
        latest[label(trial.config)] = trial
    damaged = sum(1 for _ in log.lines()) - len(lines)
    counts = {"Damaged lines of the log": damaged, "Earlier trials, of other templates or on another GPU,": lapsed}
    notes = [f"{what} left out: {count}." for what, count in counts.items() if count > 0]
    if (gpus := len({trial.serial for trial in latest.values()} - {""})) > 1:
        notes.append(f"These times are from {gpus} GPUs of this model, as after an import, and may not compare.")
    return list(latest.values()), notes
