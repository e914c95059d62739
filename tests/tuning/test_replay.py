import importlib
import math
import statistics
from pathlib import Path
from types import SimpleNamespace

import pytest
import search_replay
from timing_tables import Table, read_table, synthetic_table

import flashgen
from flashgen.checking import Verdict
from flashgen.compiler import Binary
from flashgen.errors import ArgumentError, KernelError
from flashgen.gpus import GPUS
from flashgen.kernels import variants
from flashgen.tuning import compiling, judges, search
from tests.cache.records import empty_caches

GPU, PROBLEM = GPUS["rtx4090"], search_replay.SHAPES["rtx4090 d64"]
RANKED = variants(PROBLEM, GPU)


def table(seed):
    return synthetic_table("test", PROBLEM, RANKED, seed)


@pytest.fixture
def clock(monkeypatch):
    """A GPU whose times are a table's, and a compiler that does nothing. Gives the table, and the variants timed."""
    drawn, timed = table(0), []

    class Clock(judges.Measurements):
        def trial(self, variant, binary, best_ms=math.inf):
            timed.append(variant)
            if drawn.times_ms[variant] == math.inf:
                raise KernelError("it is wrong")
            return drawn.times_ms[variant]

        def final(self, entrants):
            return judges.Ranking([drawn.times_ms[variant] for variant, _ in entrants], 0, {})

    def compile_source(source, target):
        return Binary("key", source, "", b"", "")

    monkeypatch.setattr(compiling, "compile_source", compile_source)
    monkeypatch.setattr("flashgen.cache.store.compile_source", compile_source)
    monkeypatch.setattr(search, "verify", lambda *given: Verdict(True, "full", "emulator"))
    monkeypatch.setattr(search, "compile_threads", lambda: search_replay.AHEAD)
    monkeypatch.setattr(search, "judge_for", Clock)
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / ".ci")
    monkeypatch.setattr(importlib.import_module("gpu_table"), "Measurements", Clock)
    return drawn, timed


def test_a_replay_tries_what_the_tuner_tries(clock, tmp_path, monkeypatch):
    drawn, timed = clock
    flashgen.tune(PROBLEM, device="emu:rtx4090", cache=empty_caches(tmp_path, monkeypatch)[0].path, trials=20)
    replayed = []

    def measure(variant):
        replayed.append(variant)
        return drawn.times_ms[variant]

    search_replay.searched(drawn, search_replay.table_default(drawn), measure, 20, 0, search_replay.AHEAD)
    assert replayed == timed and len(set(timed)) == 20


def test_replays_the_tables_that_the_gpu_script_writes(clock, tmp_path, capsys):
    drawn, timed = clock
    device = SimpleNamespace(name="emu:rtx4090", gpu=GPU, has_clock=True)
    importlib.import_module("gpu_table").write_table(device, tmp_path, "table-0", PROBLEM, 60, 20)
    path = tmp_path / "table-0.csv"
    assert read_table(path).times_ms == {variant: drawn.times_ms[variant] for variant in timed}

    search_replay.main([str(tmp_path), "--seeds", "2"])
    out = capsys.readouterr().out
    assert f"table-0  measured  mma     {len(timed)}" in out and "synthetic" not in out

    path.write_text(path.read_text().replace("stages", "phases"))
    with pytest.raises(ArgumentError, match="no table of today's knobs"):
        read_table(path)


def test_a_folder_with_no_table_is_an_error(tmp_path, capsys):
    with pytest.raises(SystemExit):
        search_replay.main([str(tmp_path)])
    assert "there is no table-N.csv" in capsys.readouterr().err


def test_regret_is_the_winners_true_time_above_the_best():
    times = dict.fromkeys(RANKED[:20], 3.0) | {RANKED[18]: math.inf, RANKED[19]: 2.0}
    few = Table("test", "measured", PROBLEM, times)
    assert list(search_replay.replay(few, 30, 0).values()) == [0, 0, 0, 0.5]
    assert search_replay.replay(few, 19, 0)["estimator's order"] == 0.5


def test_the_search_meets_the_goal_where_the_others_miss_it():
    results = [search_replay.replay(table(seed), 30, seed) for seed in range(7)]
    found, *others = (statistics.median(result[method] for result in results) for method in results[0])
    assert found <= search_replay.GOAL < min(others)
    assert table(1) == table(1) != table(2) and table(1).origin == "synthetic"


@pytest.mark.slow
def test_with_no_measured_table_every_shape_is_replayed_and_called_synthetic(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(search_replay, "TABLES", tmp_path)
    search_replay.main(["--seeds", "1"])
    rows = capsys.readouterr().out.splitlines()[2:]
    assert [row.split("  ")[0] for row in rows if " synthetic " in row] == list(search_replay.SHAPES)
