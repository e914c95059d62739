"""Who tunes what. The runners are scripted; tests/cli has real ones."""

import dataclasses
import threading

import pytest

from flashgen.cache import Trial
from flashgen.errors import DeviceError, FlashgenWarning, KernelError
from flashgen.gpus import GPUS
from flashgen.tuning import JobScheduler, Progress, SearchPlan, SearchRunner
from flashgen.tuning.runners import GpuInfo, Stopped
from tests.cache.records import GPU, PROBLEM, empty_caches, winner

PROBLEMS = [dataclasses.replace(PROBLEM, batch=batch) for batch in (1, 2, 4, 8)]


class Scripted(SearchRunner):
    def __init__(self, serial, gpu=GPU, act=lambda problem: None, executor="hardware"):
        self.gpu_info = GpuInfo(f"gpu-{serial}", gpu, executor, "measured", serial)
        self.act, self.given, self.stopped = act, {}, threading.Event()

    def search(self, problem, cache, plan, report):
        self.given[problem] = plan.seconds
        report(Progress(0, 1, 0, 1.0, "scripted", (plan.seconds or 0) / 2))
        self.act(problem)
        return dataclasses.replace(winner(), problem=problem, gpu=self.gpu_info.gpu)

    def stop(self):
        self.stopped.set()


class Heard:
    def __init__(self):
        self.winners, self.failures, self.running, self.most_at_once = [], {}, set(), 0

    def problems_for(self, gpu):
        return PROBLEMS

    def planned(self, jobs):
        pass

    def started(self, job):
        self.running.add(job)
        self.most_at_once = max(self.most_at_once, len(self.running))

    def progressed(self, job, progress):
        assert job in self.running

    def finished(self, job, winner, searched):
        self.running.remove(job)
        self.winners.append((winner.gpu.capability, winner.problem.batch))

    def failed(self, job, error):
        self.failures[job.problem.batch] = str(error)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    return empty_caches(tmp_path, monkeypatch)[0]


def run(cache, *runners, seconds=None, arrivals=list, heard=None):
    heard = heard or Heard()
    JobScheduler(cache, heard, SearchPlan(5, seconds), skip_tuned=False).run(runners, arrivals)
    return heard


def raising(error, *batches):
    def act(problem):
        if not batches or problem.batch in batches:
            raise error

    return act


def test_each_model_gets_every_problem_once_and_its_gpus_work_side_by_side(cache):
    meeting = threading.Barrier(2, timeout=30)
    pair = [Scripted(serial, act=lambda problem: meeting.wait()) for serial in "ab"]
    late = [Scripted("c", GPUS["t4"])]
    heard = run(cache, *pair, arrivals=lambda: [late.pop()] if late else [])
    assert sorted(heard.winners) == [(capability, batch) for capability in (75, 80) for batch in (1, 2, 4, 8)]
    assert [len(runner.given) for runner in pair] == [2, 2]


def test_an_emulated_gpu_takes_no_work_from_a_real_one_of_its_model(cache):
    runners = Scripted("a"), Scripted("", executor="emulator")
    run(cache, *runners)
    assert [list(runner.given) for runner in runners] == [PROBLEMS, PROBLEMS]


def test_one_gpu_never_runs_two_searches(cache):
    heard = run(cache, Scripted("a"), Scripted("a"))
    assert (len(heard.winners), heard.most_at_once) == (4, 1)


def test_a_half_done_search_goes_back_to_its_gpu(cache):
    for problem, serial in zip(PROBLEMS, ("b", "gone", "b", "a"), strict=True):
        cache.trial_log(problem, GPU, "hardware").append(Trial({}, "key", "ok", 1.0, serial=serial))
    runners = [Scripted(serial) for serial in "cab"]
    run(cache, *runners)
    assert [next(iter(runner.given)).batch for runner in runners] == [2, 8, 1]


def test_what_a_gpus_trials_left_of_the_budget_is_divided_by_its_turns(cache):
    meeting = threading.Barrier(2, timeout=30)
    runners = [Scripted(serial, act=lambda problem: meeting.wait()) for serial in "ab"]
    run(cache, *runners, seconds=10000)
    for runner in runners:
        assert list(runner.given.values()) == [5000, 7500]


def test_a_failing_problem_spares_the_rest(cache):
    heard = run(cache, Scripted("a", act=raising(KernelError("none passed"), 2)))
    assert ([batch for _, batch in heard.winners], heard.failures) == ([1, 4, 8], {2: "none passed"})


def test_a_lost_gpus_problem_moves_to_another(cache):
    with pytest.warns(FlashgenWarning, match="going on without gpu-a: it fell off the bus"):
        heard = run(cache, Scripted("a", act=raising(DeviceError("it fell off the bus"))), Scripted("b"))
    assert (len(heard.winners), heard.failures) == (4, {})


def test_losing_the_last_gpu_fails_what_is_left(cache):
    heard = run(cache, Scripted("a", act=raising(DeviceError("gone"), 4)))
    assert (len(heard.winners), heard.failures) == (2, {4: "gone", 8: "gone"})


def test_a_problem_that_takes_gpus_down_gets_only_two(cache):
    with pytest.warns(FlashgenWarning) as caught:
        heard = run(cache, *(Scripted(serial, act=raising(DeviceError("gone"), 1)) for serial in "abcd"))
    assert (len(caught), len(heard.winners), heard.failures) == (2, 3, {1: "gone"})


def test_ctrl_c_stops_every_runner_and_waits_for_it(cache):
    class Interrupted(Heard):
        def progressed(self, job, progress):
            raise KeyboardInterrupt

    ended = []

    def until_stopped(index):
        def act(problem):
            ended.append(runners[index].stopped.wait(30))
            raise Stopped

        return act

    runners = [Scripted(serial, act=until_stopped(index)) for index, serial in enumerate("ab")]
    with pytest.raises(KeyboardInterrupt):
        run(cache, *runners, heard=Interrupted())
    assert ended == [True, True]
