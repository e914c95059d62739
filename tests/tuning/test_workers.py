"""Searches with real workers: on the stand-in GPU, with candidates that misbehave, and under signals."""

import json
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

import flashgen
from flashgen import cli
from flashgen.cache import Cache, TrialLog
from flashgen.checking import Hang, Worker, verdicts
from flashgen.compiler import compile_source
from flashgen.devices import open_device
from flashgen.errors import DeviceError, FlashgenWarning, KernelError
from flashgen.gpus import GPUS
from flashgen.kernels import variants
from flashgen.kernels.copy import COPY_NAME, copy_source
from flashgen.problem import Problem
from flashgen.tuning import compiling, evaluators, trials
from tests.cache.records import only
from tests.standin import environment, on_standin
from tests.tuning import jobs
from tests.tuning.faults import compile_with_fault, live_processes, wait_for

PROBLEM = Problem(heads=1, seqlen_q=16, head_dim=16)
TUNE = [sys.executable, "-m", "flashgen", "tune", "--heads", "1", "--seqlen", "16", "--head-dim", "16", "--json"]
STRICT = """
import hashlib, numpy as np, flashgen
v = np.full((1, 16, 1, 16), 3, np.float16)
print(hashlib.sha256(flashgen.load(flashgen.Problem(heads=1, seqlen_q=16, head_dim=16)).cubin).hexdigest())
print(flashgen.attention(v, v, v).mean())
"""


@pytest.mark.slow
def test_a_budget_buys_trials_of_both_families_and_a_strict_process_runs_the_winner(tmp_path):
    """Nothing is cut down here but the GPU, which has few SMs and a small L2."""
    variables = environment(gpu="h100", sms=2, l2_bytes=4096) | {"FLASHGEN_CACHE": str(tmp_path)}
    command = [*TUNE, "--device", "cuda:0", "--budget", "15s"]
    child = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert child.returncode == 0 and "warning" not in child.stderr, child.stderr
    (found,) = json.loads(child.stdout)
    log = TrialLog(tmp_path, only(tmp_path, "*.jsonl")).read()
    assert [trial.config["family"] for trial in log[:2]] == ["wgmma", "mma"] and found["trials"] == len(log) > 2
    assert (found["origin"], found["check"]["on"], found["check"]["level"]) == ("measured", "hardware", "full")
    assert found["time_ms"] <= found["default"]["time_ms"] and found["timing"]["rounds"] >= 3
    strict = subprocess.run(
        [sys.executable, "-c", STRICT], env=variables | {"FLASHGEN_STRICT": "1"}, stdout=subprocess.PIPE
    )
    assert strict.stdout.decode().split() == [found["cubin_sha256"], "3.0"]


def test_one_warm_worker_serves_all_of_a_commands_searches(tmp_path, monkeypatch):
    started, start = [], Worker._start
    monkeypatch.setattr(Worker, "_start", lambda worker: started.append(start(worker)) or started[-1])
    monkeypatch.setattr(verdicts, "run_check", jobs.run_check)
    line = f"tune --heads 1 --seqlen 16 --head-dim 16,32 --trials 1 --device emu:t4 --cache {tmp_path}"
    assert cli.run(line.split()) == 0
    assert len(list(tmp_path.rglob("*.emulator"))) == 2 and [process.poll() for process in started] == [-9]


@on_standin(gpu="t4", l2_bytes=4096)
def test_tuning_a_cache_on_a_gpu_checks_the_append_too(tmp_path):
    jobs.install()
    decode = Problem(heads=1, seqlen_q=1, seqlen_k=16, head_dim=16, kvcache=True)
    flashgen.tune(decode, device="cuda:0", trials=1, cache=tmp_path)
    cache = Cache(tmp_path, strict=True)
    assert cache.check(cache.build(copy_source(), "sm_75", COPY_NAME), GPUS["t4"], "hardware")["passed"]


@on_standin(gpu="t4", l2_bytes=4096)
def test_a_candidate_that_is_wrong_crashes_or_hangs_costs_one_trial(tmp_path):
    faults, planted = ["wrong", "crash", "hang", None], []

    def compile_next(source, target):
        planted.append(faults.pop(0))
        return compile_with_fault(planted[-1], source, target) if planted[-1] else compile_source(source, target)

    trials.compile_threads, compiling.compile_source, evaluators.HANG_SECONDS = lambda: 1, compile_next, 3
    jobs.install()
    with pytest.warns(FlashgenWarning, match="REJECTED") as caught:
        found = flashgen.tune(PROBLEM, device="cuda:0", trials=5, cache=tmp_path)
    first, *failed, last = Cache(tmp_path).trial_log(PROBLEM, GPUS["t4"], "hardware").read()
    assert (first.outcome, last.outcome, len(caught)) == ("ok", "ok", 3)
    for trial, words in zip(failed, ("wrong result", "crashed", "hang"), strict=True):
        assert words in trial.reason
    assert found.config in (first.config, last.config)


def scripted_evaluator(*replies):
    """Returns an evaluator whose worker gives these replies in turn, and the names of the jobs that it was given."""
    pending, names = list(replies), []

    def run(seconds, job, *arguments):
        names.append(job.__name__)
        worker.running = not isinstance(reply := pending.pop(0), Exception)
        if not worker.running:
            raise reply
        return reply

    worker = SimpleNamespace(running=False, run_retrying=run, job_seconds=1.0)
    evaluator = evaluators.TimingEvaluator(PROBLEM, open_device("emu:t4"), worker)
    return lambda: evaluator.trial(variants(PROBLEM, GPUS["t4"])[0], None), names


def test_a_crash_is_blamed_only_if_it_recurs_in_a_fresh_worker():
    trial, names = scripted_evaluator(0.5, 1.0, KernelError("inherited"), 0.5, 0.5, 2.0, 0.5, Hang("its own"))
    assert (trial(), trial()) == (1.0, 2.0)
    with pytest.raises(Hang):
        trial()
    assert names == ["run_check", "time_trial", *["run_check"] * 3, "time_trial", "run_check", "time_trial"]


def test_a_gpu_that_fails_a_good_kernel_ends_the_search():
    trial, _ = scripted_evaluator(0.5, 1.0, KernelError("crashed"), KernelError("crashed"))
    trial()
    with pytest.raises(DeviceError, match=r"passed before.*resume"):
        trial()


@pytest.mark.parametrize(("signum", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_signal_loses_no_trial_and_leaves_no_worker(tmp_path, monkeypatch, capsys, signum, status):
    command = [*TUNE, "--device", "emu:t4", "--trials", "4", "--cache", str(tmp_path)]
    log = Cache(tmp_path).trial_log(PROBLEM, GPUS["t4"], "emulator")

    def interrupt(when):
        # A shell starts a background job with SIGINT ignored, and Python would keep it so.
        with subprocess.Popen(
            command, stderr=subprocess.PIPE, text=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        ) as child:
            seen = wait_for(lambda: when(child))
            child.send_signal(signum)
            said = child.stderr.read()
        assert child.returncode == status and "Traceback" not in said, said
        assert ("same command to resume" in said) == (signum == signal.SIGINT)
        return seen

    finished = interrupt(lambda child: len(log.read()) >= 2 and log.read())
    (worker,) = interrupt(lambda child: [pid for pid, parent in live_processes().items() if parent == child.pid])
    wait_for(lambda: worker not in live_processes(), 30)
    monkeypatch.setattr(verdicts, "run_check", jobs.run_check)
    assert cli.run(command[3:]) == 0
    resumed = capsys.readouterr()
    assert json.loads(resumed.out)[0]["trials"] == len(log.read()) == 4
    assert log.read()[: len(finished)] == finished
    assert "resumes after 4 trials" in resumed.err
