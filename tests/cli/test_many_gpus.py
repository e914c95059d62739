"""`flashgen tune` over several local GPUs."""

import dataclasses

import pytest

from flashgen import cli
from flashgen.cache import Cache
from flashgen.checking import Verdict
from flashgen.errors import KernelError
from flashgen.gpus import GPUS
from flashgen.problem import Problem
from flashgen.tuning import Search, evaluators, search, trials
from tests.cache.records import only
from tests.standin import on_standin

SHAPE = "--heads 1 --head-dim 16"

pytestmark = pytest.mark.usefixtures("passing_check")


def tuned(result):
    return [(record["gpu"]["capability"], record["problem"]["seqlen_q"]) for record in result.json]


def test_a_list_tunes_each_problem_for_each_model_and_not_again(flashgen, caches):
    line = f"tune {SHAPE} --seqlen 16,64 --trials 1 --device emu:t4,emu:a100,emu:t4 --json"
    first = flashgen(line)
    assert tuned(first) == [(75, 16), (75, 64), (80, 16), (80, 64)] and len(caches[0].winners("*/*")) == 4
    assert "of 4 on emu:a100: length 16\n" in first.err
    again = flashgen(line)
    assert again.json == first.json and again.err.count("Already tuned") == 4 and "Tuning" not in again.err

    for cubin in caches[0].path.rglob("mma-sm_75-*.cubin"):
        cubin.unlink()
    assert flashgen(line).err.count("Tuning") == 2
    longer = flashgen(f"tune {SHAPE} --seqlen 16 --trials 2 --device emu:t4,emu:t4 --json")
    assert longer.json[0]["trials"] == 2 and "resumes after 1 trial." in longer.err


def test_each_model_gets_its_own_defaults_and_the_sizes_that_fit(flashgen, monkeypatch):
    monkeypatch.setenv("FLASHGEN_DEVICE", "emu:t4, EMU:H100")
    assert [problem["dtype"] for problem in flashgen("tune --dry-run --json").json] == ["fp16", "bf16"]
    status, out, err = flashgen("tune --dry-run --batch 1,256")
    assert status == 0 and out.startswith("1 problem on Tesla T4") and "2 problems on NVIDIA H100" in out
    assert out.count(" 256 ") == 1
    assert "Skipped, because it does not fit" in err and "Tesla T4" in err


def test_a_failing_problem_is_named_and_the_others_are_stored(flashgen, caches, monkeypatch):
    real = Search.run

    def run(self, *limits):
        if self._problem.seqlen_q == 16:
            raise KernelError("no candidate passed")
        return real(self, *limits)

    monkeypatch.setattr(Search, "run", run)
    status, out, err = flashgen(f"tune {SHAPE} --seqlen 16,64 --trials 1 --device emu:t4,emu:t4")
    assert status == 1 and "length 64" in out and only(caches[0].path / "winners", "*q64*.json")
    assert err.splitlines()[-1].startswith("error: 1 of 2 problems was not tuned")
    assert "length 16" in err.splitlines()[-1] and err.endswith("no candidate passed\n")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("tune --device cuda:0,cuda", "names cuda:0 twice"),
        ("tune --device emu:t4,", "is not known"),
        ("tune --device emu:t4,tpu", "'tpu' is not known"),
        ("inspect --device cuda:all", "only `flashgen tune`"),
    ],
)
def test_a_bad_list_is_refused(flashgen, line, words):
    status, _, err = flashgen(line)
    assert status == 2 and words in err


@on_standin(gpu="t4")
def test_cuda_all_uses_both_gpus_and_never_mixes_their_times(tmp_path):
    class Clock(evaluators.TimingEvaluator):
        """The second GPU is the slower."""

        def trial(self, variant, binary, best_ms=None):
            return 1.0 + int(self.device.name[-1])

        def final(self, candidates):
            return evaluators.Ranking([self.trial(*built) for built in candidates], 0.02, {})

    trials.evaluator_for, search.verify = Clock, lambda *given: Verdict(True, "full", "hardware")
    cache, short = Cache(tmp_path), Problem(heads=1, seqlen_q=16, head_dim=16)

    def tune(options):
        assert cli.run(f"tune {SHAPE} --cache {tmp_path} {options}".split()) == 0
        logs = [cache.trial_log(dataclasses.replace(short, batch=batch), GPUS["t4"], "hardware") for batch in (1, 8)]
        return [[(trial.time_ms, trial.serial[-2:]) for trial in log.read()] for log in logs]

    on_first, on_second = (1.0, "00"), (2.0, "01")
    assert tune("--seqlen 16 --batch 1,8 --trials 1 --device cuda:all") == [[on_first], [on_second]]
    assert tune("--seqlen 16 --batch 8,1 --trials 2 --device cuda:all") == [[on_first] * 2, [on_second] * 2]
    assert tune("--seqlen 16 --trials 1 --device cuda:1")[0] == [on_first, on_first, on_second]
    assert cache.winners_for(short, GPUS["t4"])[0].trials == 1
    assert cli.run(["tune", "--device", "cuda:all,cuda:1"]) == 2
    assert cli.run(["tune", "--device", "cuda:0,cuda:2"]) == 1
