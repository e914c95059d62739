import csv
import dataclasses
import json
import math
import statistics

import pytest
import search_replay
from timing_tables import Table, read_table, synthetic_table

import flashgen
from flashgen.checking import Verdict
from flashgen.compiler import Binary
from flashgen.errors import ArgumentError
from flashgen.gpus import GPUS
from flashgen.tuning import compiling, evaluators, search, trials
from tests.cache.records import empty_caches

GPU, PROBLEM = GPUS["h100"], search_replay.SHAPES["h100 backward"]
FAMILIES = search.feasible_variants(PROBLEM, GPU)
RANKED = FAMILIES[0]


def table(seed):
    return synthetic_table("test", PROBLEM, FAMILIES, seed)


@pytest.fixture
def clock(monkeypatch):
    """A GPU whose times are a table's, and a compiler that does nothing. Gives the table, and the variants timed."""
    drawn, timed = table(0), []
    drawn.times_ms.update({variant: 9.0 for variant, time_ms in drawn.times_ms.items() if time_ms == math.inf})

    class Clock(evaluators.TimingEvaluator):
        def trial(self, variant, binary, best_ms=math.inf):
            timed.append(variant)
            return drawn.times_ms[variant]

        def final(self, candidates):
            return evaluators.Ranking([drawn.times_ms[variant] for variant, _ in candidates], 0, {})

    def compile_source(source, target):
        return Binary("key", source, "", b"", "")

    monkeypatch.setattr(compiling, "compile_source", compile_source)
    monkeypatch.setattr("flashgen.cache.store.compile_source", compile_source)
    monkeypatch.setattr(search, "verify", lambda *given: Verdict(True, "full", "emulator"))
    monkeypatch.setattr(trials, "compile_threads", lambda: search_replay.AHEAD)
    monkeypatch.setattr(trials, "evaluator_for", Clock)
    return drawn, timed


def test_a_replay_tries_what_the_tuner_tries(clock, tmp_path, monkeypatch):
    drawn, timed = clock
    flashgen.tune(PROBLEM, device="emu:h100", cache=empty_caches(tmp_path, monkeypatch)[0].path, trials=20)
    replayed = []

    def measure(variant):
        replayed.append(variant)
        return drawn.times_ms[variant]

    search_replay.searched("guided", drawn, search_replay.table_defaults(drawn), measure, 20, 0, search_replay.AHEAD)
    assert replayed == timed and len(set(timed)) == 20


def test_replays_a_table_from_hardware(tmp_path, capsys):
    times = {variant: 1.0 + number for number, variant in enumerate(RANKED[:20])}
    about = {"problem": dataclasses.asdict(PROBLEM), "limits": dataclasses.asdict(GPU), "pinned": {"family": "wgmma"}}
    path = tmp_path / "table-0.csv"
    path.with_suffix(".json").write_text(json.dumps(about))
    with path.open("w", newline="") as file:
        rows = ([*variant.config.values(), time_ms] for variant, time_ms in times.items())
        csv.writer(file).writerows([[*RANKED[0].config, "measured_ms"], *rows])
    assert read_table(path).times_ms == times

    search_replay.main([str(tmp_path), "--seeds", "2"])
    out = capsys.readouterr().out
    assert "table-0  measured  wgmma     20" in out and "synthetic" not in out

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
    assert list(search_replay.replay(few, 30, 0).values()) == [0, 0, 0, 0, 0.5]
    assert search_replay.replay(few, 19, 0)["estimator's order"] == 0.5


def test_the_default_sampler_meets_the_goal_on_a_synthetic_table():
    """This is a smoke test, not evidence: the table is made from the estimator that guides the search."""
    results = [search_replay.replay(table(seed), 30, seed) for seed in range(7)]
    medians = {method: statistics.median(result[method] for result in results) for method in results[0]}
    assert medians["guided"] <= search_replay.GOAL < min(medians["tpe"], medians["random"], medians["estimator alone"])
    assert table(1) == table(1) != table(2) and table(1).origin == "synthetic"


@pytest.mark.slow
def test_with_no_measured_table_every_shape_is_replayed_and_called_synthetic(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(search_replay, "TABLES", tmp_path)
    search_replay.main(["--seeds", "1"])
    rows = capsys.readouterr().out.splitlines()[2:]
    assert [row.split("  ")[0] for row in rows if " synthetic " in row] == list(search_replay.SHAPES)
