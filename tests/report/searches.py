"""Made-up searches in a cache."""

import dataclasses
import json

from flashgen.cache import Trial
from flashgen.cache.winners import record_path
from tests.cache.records import GPU, PROBLEM, config, winner

MARKUP = """"'></title></svg></pre><img src=x onerror=alert(1)><script>alert(1)</script>{{ 7 * 7 }}&amp;"""


def trial(time_ms, key="key", serial="", **knobs):
    """A time that is text is the reason for a rejection."""
    knobs = {**config(), "stages": 1, **knobs}
    if isinstance(time_ms, str):
        return Trial(knobs, key, "flawed", reason=time_ms)
    return Trial(knobs, key, "ok", time_ms, serial=serial)


def store_search(cache, origin="measured", problem=PROBLEM):
    """Six trials, of which the third is rejected and the fifth wins. Gives the log."""
    trials = [
        trial(2.0, block_n=16),
        trial(2.2, block_n=16, stages=2),
        trial("it spills 48 bytes a thread", block_m=128),
        trial(1.1, stages=2),
        trial(1.0),
        trial(1.5, block_m=64),
    ]
    default = {"config": trials[0].config, "time_ms": 2.0}
    cache.store_winner(winner(problem, config=trials[4].config, default=default, origin=origin, trials=6))
    log = cache.trial_log(problem, GPU, "hardware" if origin == "measured" else "emulator")
    log.append(*trials)
    return log


def store_markup(cache):
    """Markup in every string that a record, a log or a file's name can hold."""
    knobs = {"family": MARKUP, "block_m": MARKUP, MARKUP: MARKUP}
    record = winner(
        gpu=dataclasses.replace(GPU, name=MARKUP),
        config=knobs,
        default={"config": {**knobs, "block_n": [MARKUP]}, "time_ms": None},
        check={"on": MARKUP},
    )
    cache.store_winner(record)
    trials = [Trial({**knobs, MARKUP: MARKUP * count}, MARKUP, "ok", count) for count in range(1, 5)]
    log = cache.trial_log(record.problem, record.gpu, "hardware")
    log.append(*trials, Trial({"block_n": MARKUP}, MARKUP, MARKUP, reason=MARKUP + "\ud800"))

    name = MARKUP.replace("/", "")
    folder = cache.path / "trials" / name
    folder.mkdir()
    (folder / f"{name}.emulator.jsonl").write_bytes(log.path.read_bytes())
    (folder / f"{name}.jsonl").touch()
    record_path(cache.path, record).with_name(f"{name}.json").write_text(json.dumps(MARKUP))
