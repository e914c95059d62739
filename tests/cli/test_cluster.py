"""`flashgen tune --scheduler`, with real `dask scheduler` and `dask worker` processes."""

import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from flashgen.cache import Cache
from flashgen.devices import open_device
from flashgen.gpus import GPUS
from flashgen.problem import Problem
from flashgen.runtime.selection import copy_binary, look_up
from flashgen.tuning import cluster
from tests.standin import environment
from tests.tuning.clusters import DaskCluster
from tests.tuning.faults import live_processes, wait_for

SHAPE = "--heads 1 --head-dim 16 --trials 2"
T4 = GPUS["t4"]
EMULATED = {"FLASHGEN_DEVICE": "emu:t4"}


def problem(length):
    return Problem(heads=1, seqlen_q=length, head_dim=16)


def logged(cache, length, executor="emulator"):
    return cache.trial_log(problem(length), T4, executor).read()


@pytest.fixture
def dask(tmp_path):
    with DaskCluster(tmp_path / "cluster") as started:
        yield started


@pytest.mark.slow
def test_killed_workers_lose_no_finished_problem_and_the_same_command_resumes(flashgen, caches, dask):
    cache, line = caches[0], f"tune {SHAPE} --seqlen 16,64 --scheduler {dask.address} --json"
    dask.add_workers(*[EMULATED | {"HOLD": "64"}] * 2)

    def kill_each_worker_at_the_last_gate():
        for _ in range(2):
            worker = dask.next_held()
            wait_for(lambda: len(logged(cache, 64)) == 2 and cache.winners_for(problem(16), T4))
            worker.kill()

    with ThreadPoolExecutor(1) as pool:
        killing = pool.submit(kill_each_worker_at_the_last_gate)
        status, out, err = flashgen(line)
        killing.result()
    assert status == 1 and "warning: going on without emu:t4" in err and "Traceback" not in err, err
    assert "error: 1 of 2 problems was not tuned" in err and "stopped answering" in err
    assert "resumes after 2 trials" in err  # the second worker went on from the first one's trials
    (first,), trials = cache.winners_for(problem(16), T4), logged(cache, 64)
    assert out.count('"format"') == 1 and len(trials) == 2

    dask.add_workers(EMULATED)
    result = flashgen(line.replace(dask.address, "cluster/scheduler.json"))
    assert [record["problem"]["seqlen_q"] for record in result.json] == [16, 64] and result.json[0] == first.to_json()
    assert result.err.count("Already tuned") == result.err.count("Tuning") == 1 and logged(cache, 64) == trials

    strict = Cache(cache.path, strict=True)
    for length in (16, 64):
        choice = look_up(problem(length), T4, strict)
        assert choice.binary.checksum == choice.winner.cubin_sha256
        assert strict.check(choice.binary, T4, "emulator")["passed"]
    assert "append_kv" in copy_binary(open_device("emu:t4"), strict).ptx
    assert not (dask.folder / "cache").exists()


def test_a_scheduler_that_does_not_answer_gets_one_line(flashgen, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.3)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for address in (f"tcp://127.0.0.1:{closed.getsockname()[1]}", "nonsense://127.0.0.1"):
            status, _, err = flashgen(f"tune --scheduler {address}")
            assert status == 1 and len(err.splitlines()) == 1 and f"no Dask scheduler answers at {address}" in err


def test_a_long_wait_says_once_what_it_is_for(flashgen, monkeypatch):
    for name, seconds in {"START_SECONDS": 0.3, "NOTICE_SECONDS": 0, "DISCOVERY_SECONDS": 0.01}.items():
        monkeypatch.setattr(cluster, name, seconds)
    status, _, err = flashgen("tune --scheduler typo.json")
    waiting, error = err.splitlines()
    assert (
        status == 2
        and waiting == "Waiting up to 0 s for typo.json to name a scheduler"
        and "names no scheduler" in error
    )


def test_a_scheduler_needs_an_address_dask_and_no_device(flashgen, monkeypatch):
    assert "--scheduler is empty" in flashgen("tune --scheduler ''").err
    monkeypatch.setattr(cluster, "START_SECONDS", -1)
    assert "missing.json names no scheduler" in flashgen("tune --scheduler missing.json").err
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "flashgen[dask]" in flashgen("tune --scheduler tcp://127.0.0.1:0").err
    assert "--device has no effect" in flashgen("tune --scheduler tcp://127.0.0.1:0 --device cuda:all").err


@pytest.mark.slow
def test_workers_that_cannot_be_used_are_each_named(flashgen, dask, monkeypatch):
    line = f"tune {SHAPE} --seqlen 16 --scheduler {dask.address}"
    with monkeypatch.context() as patch:
        patch.setattr(cluster, "START_SECONDS", 1)
        status, _, err = flashgen(line)
    assert status == 1 and len(err.splitlines()) == 1 and "has had no worker" in err

    versions = [EMULATED | {"PRETEND": text} for text in ('{"flashgen": "0.0.1"}', '{"NVRTC": "12.8"}')]
    dask.add_workers({"FLASHGEN_DEVICE": ""}, *versions, environment=environment(driver=None))
    status, _, err = flashgen(line)
    assert status == 1 and len(err.splitlines()) == 4 and err.count("is left out") == 3, err
    assert "no NVIDIA driver" in err and "has flashgen 0.0.1 and" in err and "has NVRTC 12.8 and" in err

    dask.add_workers(EMULATED)
    assert len(flashgen(f"{line} --json").json) == 1


@pytest.mark.slow
def test_a_late_worker_brings_its_model_and_a_failing_problem_spares_the_rest(flashgen, caches, dask):
    dask.add_workers(EMULATED | {"HOLD": "64", "BREAK": "16"})

    def join_late():
        held = dask.next_held()
        dask.add_workers({"FLASHGEN_DEVICE": "emu:a100"}, EMULATED)
        wait_for(lambda: caches[0].winners_for(problem(16), GPUS["a100"]))
        held.kill()

    with ThreadPoolExecutor(1) as pool:
        joining = pool.submit(join_late)
        status, _, err = flashgen(f"tune {SHAPE} --seqlen 16,64 --scheduler {dask.address}")
        joining.result()
    assert status == 1 and "1 of 4 problems was not tuned" in err and "ZeroDivisionError" in err, err
    tuned = {(winner.gpu.capability, winner.problem.seqlen_q) for _, winner in caches[0].winners("*/*")}
    assert tuned == {(75, 64), (80, 16), (80, 64)}


@pytest.mark.slow
def test_two_workers_on_one_gpu_take_turns(flashgen, caches, dask):
    dask.add_workers(*[{"FLASHGEN_DEVICE": "cuda:1"}] * 2, environment=environment(gpu="t4", l2_bytes=4096))
    status, _, err = flashgen(f"tune {SHAPE} --trials 1 --seqlen 16,64 --scheduler {dask.address}")
    assert status == 0 and "are one GPU" in err, err
    assert "\n  1/2 " not in err.split("Tuning 2 of 2")[1]
    assert [winner.origin for _, winner in caches[0].winners("*/*")] == ["measured"] * 2
    assert {trial.serial[-2:] for length in (16, 64) for trial in logged(caches[0], length, "hardware")} == {"01"}


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["interrupted", "killed", "scheduler"])
def test_a_command_that_ends_early_keeps_its_trials_and_frees_the_gpu(flashgen, caches, dask, victim):
    dask.add_workers(EMULATED | {"HOLD": "16", "LEASE": "10"})
    line = f"tune {SHAPE} --seqlen 16 --scheduler {dask.address} --json"
    with subprocess.Popen(
        [sys.executable, "-m", "flashgen", *line.split()],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as command:
        worker = dask.next_held()
        (hung,) = wait_for(lambda: [pid for pid, parent in live_processes().items() if parent == worker.pid])
        trials = wait_for(lambda: len(logged(caches[0], 16)) == 2 and logged(caches[0], 16))
        (dask.scheduler if victim == "scheduler" else command).send_signal(
            signal.SIGINT if victim == "interrupted" else signal.SIGKILL
        )
        said = command.stderr.read()
    assert command.returncode == {"interrupted": 130, "killed": -9, "scheduler": 1}[victim] and "Traceback" not in said
    assert victim == "killed" or "same command" in said.splitlines()[-1], said
    if victim != "scheduler":
        result = flashgen(line)
        assert result.json[0]["trials"] == 2 and "resumes after 2 trials" in result.err
    wait_for(lambda: hung not in live_processes(), 60)
    assert logged(caches[0], 16) == trials
