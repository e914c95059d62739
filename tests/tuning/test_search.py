"""The search's decisions. The correctness check and the clock are scripted here; test_workers.py has the real ones."""

import dataclasses
import threading
import time

import pytest

import flashgen
from flashgen import cli
from flashgen.cache import Cache
from flashgen.checking import Hang, Verdict, Worker
from flashgen.compiler import compile_source
from flashgen.devices import open_device
from flashgen.errors import ArgumentError, DeviceError, DeviceMemoryError, FlashgenWarning, KernelError
from flashgen.gpus import GPUS
from flashgen.kernels import Variant
from flashgen.problem import Problem
from flashgen.runtime.selection import look_up
from flashgen.tuning import LocalRunner, SearchPlan, compiling, evaluators, search, trials
from tests.cache.records import GPU, PROBLEM, empty_caches, only, winner

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    return empty_caches(tmp_path, monkeypatch)[0]


@pytest.fixture(autouse=True)
def check_results(monkeypatch):
    """Whether each kernel passes, in turn. After the end of the list, all do."""
    outcomes = []

    def verify(worker, cache, device, *rest):
        return Verdict(outcomes.pop(0) if outcomes else True, "full", device.executor, reason="scripted")

    monkeypatch.setattr(search, "verify", verify)
    return outcomes


def tune(cache, **limits):
    return flashgen.tune(PROBLEM, device="emu:a100", cache=cache.path, **limits)


def logged(cache):
    return cache.trial_log(PROBLEM, GPU, "emulator").read()


def script_clock(monkeypatch, final, trial=lambda config: 5.0):
    """`trial` gives a trial's time, and `final` the finalists' times. Its noise is 2%."""

    class Scripted(evaluators.TimingEvaluator):
        def trial(self, variant, binary, best_ms):
            return trial(variant.config)

        def final(self, candidates):
            return evaluators.Ranking(final([variant.config for variant, _ in candidates]), 0.02, {})

    monkeypatch.setattr(trials, "evaluator_for", Scripted)


def test_the_best_estimate_wins_and_trials_count_across_runs(cache):
    assert tune(cache, trials=2).trials == 2
    first = logged(cache)
    found = tune(cache, trials=4)
    log = logged(cache)
    assert log[:2] == first and len({trial.key for trial in log}) == len(log) == found.trials == 4
    assert found.time_ms == pytest.approx(min(trial.time_ms for trial in log), rel=1e-5)
    assert (found.origin, found.default["config"]) == ("estimated", log[0].config)
    assert tune(cache, trials=1) == found == cache.winners_for(PROBLEM, GPU)[0]


def test_a_truncated_log_costs_the_cut_trial_only(cache):
    found, before = tune(cache, trials=3), logged(cache)
    path = only(cache.path, "*.jsonl")
    path.write_bytes(path.read_bytes()[:-20])
    assert (tune(cache, trials=3), logged(cache)) == (found, before)


def test_logged_trials_lapse_with_the_binary_or_the_estimator(cache, monkeypatch):
    before = tune(cache, trials=2)
    monkeypatch.setattr(trials, "binary_key", lambda source, target: "of a newer compiler")
    tune(cache, trials=2)
    assert len(logged(cache)) == 4
    estimate = Variant.estimate
    monkeypatch.setattr(Variant, "estimate", lambda *given: estimate(*given)._replace(ms=2 * estimate(*given).ms))
    assert tune(cache, trials=2).default["time_ms"] == pytest.approx(2 * before.default["time_ms"], rel=1e-4)


def test_a_spent_budget_still_gives_the_default(cache):
    found = tune(cache, budget=1e-9)
    assert (found.trials, found.config) == (1, found.default["config"])


def test_the_budget_starts_after_the_default(cache, monkeypatch):
    script_clock(monkeypatch, lambda configs: [1.0] * len(configs), lambda config: time.sleep(0.5) or 5.0)
    assert tune(cache, budget=0.25).trials > 1


def tune_hopper(cache, monkeypatch, time_ms, **limits):
    """The winner, and each trial's family and outcome."""
    script_clock(monkeypatch, lambda configs: list(map(time_ms, configs)), time_ms)
    found = flashgen.tune(PROBLEM, device="emu:h100", cache=cache.path, **limits)
    log = cache.trial_log(PROBLEM, GPUS["h100"], "emulator").read()
    return found, [(trial.config["family"], trial.outcome) for trial in log]


@pytest.mark.slow
def test_a_measurement_brings_mma_back_where_wgmma_loses(cache, monkeypatch):
    def time_ms(config):
        return {"wgmma": 2.0, "mma": 1.0}[config["family"]]

    assert tune_hopper(cache, monkeypatch, time_ms, trials=1)[1] == [("wgmma", "ok")]
    found, log = tune_hopper(cache, monkeypatch, time_ms, budget=1e-9)
    assert log == [("wgmma", "ok"), ("mma", "ok")]
    assert (found.config["family"], found.default["config"]["family"], found.default["time_ms"]) == ("mma", "wgmma", 2)


@pytest.mark.parametrize(
    ("error", "limit", "wasted"),
    [
        (Hang(Hang.WORDS), 1, 1),
        pytest.param(Hang(Hang.WORDS), 4, 1, marks=pytest.mark.slow),
        (KernelError("wrong"), 6, search.MAX_EARLY_FAILURES),
    ],
)
def test_a_broken_family_leaves_the_trials_to_the_other(cache, monkeypatch, error, limit, wasted):
    def time_ms(config):
        if config["family"] == "wgmma":
            raise error
        return 1.0

    monkeypatch.setattr(trials, "compile_threads", lambda: 1)
    with pytest.warns(FlashgenWarning, match="REJECTED `wgmma"):
        found, log = tune_hopper(cache, monkeypatch, time_ms, trials=limit)
    assert found.config["family"] == "mma" and 0 < log.count(("wgmma", "failed")) <= wasted
    assert len(log) == max(limit, 2)
    later = tune_hopper(cache, monkeypatch, lambda config: 0.5 if config["family"] == "wgmma" else 1.0, trials=limit)[0]
    assert later.config["family"] == ("wgmma" if isinstance(error, Hang) else "mma")  # a busy GPU can seem to hang


def test_a_gpu_that_breaks_during_the_comparison_blames_no_kernel(cache, monkeypatch):
    def crash(*given):
        raise KernelError("a kernel crashed")

    script_clock(monkeypatch, crash)
    monkeypatch.setattr(Worker, "run_retrying", crash)
    with pytest.raises(DeviceError, match="passed before"):
        tune(cache, trials=2)
    assert [trial.outcome for trial in logged(cache)] == ["ok", "ok"] and not cache.checks(GPU, "emulator")


def test_a_skipped_family_is_neither_searched_nor_used(cache, monkeypatch):
    tune_hopper(cache, monkeypatch, lambda config: 1.0, trials=1)
    monkeypatch.setenv("FLASHGEN_SKIP_FAMILIES", "WGMMA")
    assert look_up(PROBLEM, GPUS["h100"], cache).variant.family == "mma"
    found, log = tune_hopper(cache, monkeypatch, lambda config: 2.0, trials=1)
    assert (found.config["family"], found.trials, log[1:]) == ("mma", 1, [("mma", "ok")])
    monkeypatch.setenv("FLASHGEN_SKIP_FAMILIES", "mma,simt")
    with pytest.raises(ArgumentError, match="names 'simt': it can leave out tcgen05, wgmma and mma"):
        tune(cache, trials=1)


def test_a_winner_keeps_its_cubin_when_kernels_are_pruned_during_the_search(cache, monkeypatch):
    def verify(*given):
        assert cli.run(["cache", "prune", "--kernels", "--cache", str(cache.path)]) == 0
        assert not list(cache.path.rglob("mma-*.cubin"))
        return Verdict(True, "full", "emulator")

    monkeypatch.setattr(search, "verify", verify)
    found = tune(cache, trials=2)
    assert look_up(PROBLEM, GPU, Cache(cache.path, strict=True)).binary.checksum == found.cubin_sha256


def test_a_leader_that_fails_the_check_is_named_and_the_next_wins(cache, check_results):
    check_results.append(False)
    with pytest.warns(FlashgenWarning, match="REJECTED.*bug in the template"):
        found = tune(cache, trials=2)
    assert logged(cache)[-1].outcome == "failed" and logged(cache)[-1].config != found.config
    assert tune(cache, trials=2) == found


def test_nothing_is_stored_when_nothing_passes(cache, check_results):
    check_results += [False, False]
    with pytest.warns(FlashgenWarning, match="REJECTED"), pytest.raises(KernelError, match="no candidate passed"):
        tune(cache, trials=2)
    assert cache.winners_for(PROBLEM, GPU) == []


def test_a_compile_that_never_ends_costs_one_trial(cache, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(compiling, "COMPILE_SECONDS", 0.05)
    monkeypatch.setattr(compiling, "compile_source", lambda source, target: released.wait())
    with pytest.warns(FlashgenWarning, match="NVRTC did not finish"):
        tune(cache, trials=2)
    released.set()
    assert [trial.outcome for trial in logged(cache)] == ["ok", "not compiled"]
    monkeypatch.setattr(compiling, "COMPILE_SECONDS", 120)
    monkeypatch.setattr(compiling, "compile_source", compile_source)
    tune(cache, trials=2)
    assert logged(cache)[2].outcome == "ok"


@pytest.mark.parametrize(("default_spill", "outcome"), [(0, "flawed"), (8, "ok")])
def test_a_kernel_that_spills_is_dropped_unless_the_default_spills_too(cache, monkeypatch, default_spill, outcome):
    def spilling(source, target, nbytes):
        binary = compile_source(source, target)
        return dataclasses.replace(binary, log=f"{binary.log} {nbytes} bytes spill stores")

    monkeypatch.setattr("flashgen.kernels.space.SPILL_ATTEMPTS", 1)
    monkeypatch.setattr("flashgen.cache.store.compile_source", lambda *given: spilling(*given, default_spill))
    monkeypatch.setattr(compiling, "compile_source", lambda *given: spilling(*given, 16))
    assert tune(cache, trials=2).trials == 2
    assert [trial.outcome for trial in logged(cache)] == ["ok", outcome]


def test_tuning_on_the_emulator_leaves_a_measurement_standing(cache):
    cache.store_winner(winner())
    assert tune(cache, trials=1) == winner() == cache.winners_for(PROBLEM, GPU)[0]


@pytest.mark.parametrize(("challenger_ms", "wins"), [(0.99, False), (0.97, True)])
@pytest.mark.parametrize("stored", [None, winner(block_n=16)])
def test_the_incumbent_stays_unless_beaten_by_more_than_the_noise(cache, monkeypatch, stored, challenger_ms, wins):
    if stored:
        cache.store_winner(stored)
    script_clock(monkeypatch, lambda configs: [1.0] * (len(configs) - 1) + [challenger_ms])
    found, (default, challenger) = tune(cache, trials=2), logged(cache)
    expected = (challenger.config, challenger_ms) if wins else ((stored or default).config, 1.0)
    assert (found.config, found.time_ms, found.default["time_ms"]) == (*expected, 1.0)


def test_a_nearby_winner_that_the_search_does_not_cover_may_fail_the_check(cache, monkeypatch, check_results):
    stored = winner(dataclasses.replace(PROBLEM, seqlen_k=400))
    cache.store_winner(dataclasses.replace(stored, config=stored.config | {"splits": 2}))
    script_clock(monkeypatch, lambda configs: [1.0] * len(configs))
    check_results.append(False)
    with pytest.warns(FlashgenWarning, match="REJECTED.*splits=2"):
        found = tune(cache, trials=1)
    assert found.config == found.default["config"] == tune(cache, trials=1).config


def test_a_finalist_that_crashes_the_comparison_is_dropped_alone(cache, monkeypatch):
    def final(configs):
        if logged(cache)[0].config in configs:
            raise KernelError("it crashed")
        return [1.0] * len(configs)

    script_clock(monkeypatch, final)
    monkeypatch.setattr(Worker, "run_retrying", lambda *given: 0.5)  # the other finalist still passes its check
    with pytest.warns(FlashgenWarning, match="REJECTED.*it crashed"):
        found = tune(cache, trials=2)
    assert (found.config, found.default["time_ms"]) == (logged(cache)[1].config, None)


@pytest.mark.parametrize(
    ("problem", "options", "error", "words"),
    [
        ("8k", {}, ArgumentError, "flashgen.Problem"),
        (PROBLEM, {"trials": 0}, ArgumentError, "1 or more"),
        (PROBLEM, {"trials": 2.5}, ArgumentError, "whole number"),
        (PROBLEM, {"budget": float("nan")}, ArgumentError, "seconds"),
        (PROBLEM, {"budget": "5m"}, ArgumentError, "seconds"),
        (PROBLEM, {"sampler": "grid"}, ArgumentError, "no sampler 'grid': use one of guided, tpe, random"),
        (PROBLEM, {"sampler": dict}, ArgumentError, "instance of an Optuna sampler"),
        (PROBLEM, {"storage": "searches.db"}, ArgumentError, "such as sqlite:///"),
        (PROBLEM, {"storage": 3}, ArgumentError, "database URL"),
        (dataclasses.replace(PROBLEM, batch=0), {}, ArgumentError, "empty problem"),
        (Problem(heads=1024, seqlen_q=2**20, head_dim=128), {}, DeviceMemoryError, "smaller batch"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(cache, problem, options, error, words):
    with pytest.raises(error, match=words):
        flashgen.tune(problem, device="emu:a100", cache=cache.path, **options)
    assert not cache.path.exists()


def test_searches_side_by_side_divide_the_cores(cache, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(12))
    meeting, shares = threading.Barrier(4), []

    def verify(worker, cache, device, *rest):
        meeting.wait(60)
        shares.append(compiling.compile_threads())
        meeting.wait(60)
        return Verdict(True, "full", device.executor)

    tune(cache, trials=1)
    monkeypatch.setattr(search, "verify", verify)
    job = PROBLEM, cache, SearchPlan(1), lambda progress: None
    threads = [threading.Thread(target=LocalRunner(open_device("emu:a100")).search, args=job) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert shares == [3] * 4 and compiling.compile_threads() == 8
