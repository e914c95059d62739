"""The copy of a search in an Optuna storage."""

import optuna
import pytest
from optuna.trial import TrialState

import flashgen
from flashgen import cli
from flashgen.checking import Verdict
from flashgen.errors import FlashgenWarning
from flashgen.tuning import search, trials
from tests.cache.records import GPU, PROBLEM, empty_caches


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    cache = empty_caches(tmp_path, monkeypatch)[0]
    monkeypatch.setenv("FLASHGEN_CACHE", str(cache.path))
    monkeypatch.setenv("FLASHGEN_DEVICE", "emu:a100")
    monkeypatch.setattr(search, "verify", lambda *given: Verdict(True, "full", "emulator"))
    return cache


def studies(storage):
    return [optuna.load_study(study_name=name, storage=storage) for name in optuna.get_all_study_names(storage)]


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_a_storage_gets_each_logged_trial_once_and_optuna_plots_it(cache, tmp_path):
    url = f"sqlite:///{tmp_path}/searches.db"
    flashgen.tune(PROBLEM, trials=2)
    for limit in (3, 4):
        found = flashgen.tune(PROBLEM, trials=limit, storage=url, sampler=optuna.samplers.RandomSampler(limit))
    (study,), log = studies(url), cache.trial_log(PROBLEM, GPU, "emulator").read()
    assert [(trial.params, trial.value) for trial in study.trials] == [(trial.config, trial.time_ms) for trial in log]
    assert study.best_value == pytest.approx(found.time_ms, rel=1e-5) and "estimated ms" in study.study_name
    history = optuna.visualization.matplotlib.plot_optimization_history(study)
    assert len(history.collections[0].get_offsets()) == 4


def test_each_search_of_a_command_has_its_study_and_lapsed_trials_keep_theirs(tmp_path, monkeypatch, capsys):
    url = f"sqlite:///{tmp_path}/searches.db"
    line = f"tune --heads 1 --seqlen 16,64 --head-dim 16 --trials 2 --sampler TPE --storage {url}".split()
    assert cli.run([*line, "--dry-run"]) == 0 and not (tmp_path / "searches.db").exists()
    assert cli.run(line) == 0 and "[I " not in capsys.readouterr().err
    monkeypatch.setattr(trials, "binary_key", lambda source, target: "of a newer compiler")
    assert cli.run(line) == 0
    assert [len(study.trials) for study in studies(url)] == [2] * 4


def test_a_finalist_that_fails_the_check_shows_as_a_failed_trial(monkeypatch):
    outcomes, storage = [True, False], optuna.storages.InMemoryStorage()
    monkeypatch.setattr(search, "verify", lambda *given: Verdict(outcomes.pop(), "full", "emulator", reason="wrong"))
    with pytest.warns(FlashgenWarning, match="REJECTED"):
        found = flashgen.tune(PROBLEM, trials=2, storage=storage)
    last = studies(storage)[0].trials[-1]
    assert (last.state, last.user_attrs["reason"]) == (TrialState.FAIL, "wrong") and last.params != found.config


def test_a_storage_that_fails_costs_one_warning_and_no_trial():
    class Full(optuna.storages.InMemoryStorage):
        def create_new_trial(self, *given, **options):
            raise OSError("the disk is full")

    with pytest.warns(FlashgenWarning, match="the disk is full") as caught:
        assert flashgen.tune(PROBLEM, trials=2, storage=Full()).trials == 2
    assert len(caught) == 1
