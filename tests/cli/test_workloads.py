"""`--model` and `--problems` in each command that takes them."""

import dataclasses
import json
from pathlib import Path

import pytest

from flashgen import checking
from flashgen.cache import Cache
from flashgen.errors import DeviceMemoryError
from flashgen.problem import Problem
from flashgen.runtime.selection import look_up
from tests.bench.test_command import bench
from tests.cache.records import GPU, PROBLEM, winner

COMMANDS = "tune", "inspect", "verify", "bench", "cache build"
MODEL = "--model config.json --seqlen 64"
FILE = "--problems calls.json"
SIMPLE = dataclasses.replace(PROBLEM, dtype="fp32")  # its kernels compile quickly
LONGER = dataclasses.replace(SIMPLE, seqlen_q=201)
CAUSAL = dataclasses.replace(SIMPLE, causal=True)


@pytest.fixture(autouse=True)
def files(flashgen):
    model = {"num_attention_heads": 2, "hidden_size": 32, "num_hidden_layers": 1, "dtype": "float32"}
    Path("config.json").write_text(json.dumps(model))
    Path("calls.json").write_text(json.dumps([problem.as_dict() for problem in (SIMPLE, LONGER, CAUSAL)]))


@pytest.fixture
def checked(monkeypatch):
    """The problems that the check was run on. It passes those with a batch of 1, and has no room for others."""
    seen = []

    def verify(worker, cache, device, variant, binary, level, problem, replace):
        if problem.batch > 1:
            raise DeviceMemoryError("it is full")
        seen.append(problem)
        return checking.Verdict(True, level, "emulator", error_ratio=0.5)

    monkeypatch.setattr(checking, "verify", verify)
    return seen


def problems(rows):
    return [Problem(**row.get("problem", row)) for row in rows]


@pytest.mark.parametrize("source", [MODEL, FILE])
def test_every_command_lists_the_same_problems(flashgen, caches, source):
    tables = {flashgen(f"{command} {source} --dry-run").out for command in COMMANDS}
    lists = [problems(flashgen(f"{command} {source} --dry-run --json").json) for command in COMMANDS]
    (table,) = tables
    assert lists == lists[:1] * len(COMMANDS) and table.count(" simt") == len(lists[0]) > 1
    assert not caches[0].path.exists()


def test_a_dry_run_shows_the_family_of_a_winner_or_of_a_pin(flashgen, caches):
    rows = [PROBLEM.as_dict(), {**PROBLEM.as_dict(), "config": {"family": "simt"}}]
    line = f"tune --dry-run --problems '{json.dumps(rows)}'"
    assert flashgen(line).out.splitlines()[-2:] == ["1  mma     -", "2  simt    family=simt"]
    assert flashgen(line.replace("tune --dry-run", "inspect --pick 2 --json")).json["config"]["family"] == "simt"
    caches[0].store_winner(winner(config={"family": "simt"}))
    assert "\n1  simt " in flashgen(line).out


def test_decoding_takes_its_own_batches(flashgen):
    found = problems(flashgen(f"tune {MODEL} --batch 2 --decode-batch 8,64 --dry-run --json").json)
    assert [(problem.batch, problem.kvcache) for problem in found] == [(2, False), (8, True), (64, True)]


def test_options_filter_a_file_and_pick_keeps_the_numbers(flashgen):
    assert problems(flashgen(f"tune {FILE} --dry-run --json --seqlen 200").json) == [SIMPLE, CAUSAL]
    assert problems(flashgen(f"tune {FILE} --dry-run --json --pick 3,2").json) == [LONGER, CAUSAL]
    assert flashgen(f"tune {FILE} --dry-run --pick 3").out.splitlines()[-1].startswith("3  ")


def test_inspect_lists_several_problems_and_prints_the_one_that_is_picked(flashgen):
    status, out, err = flashgen(f"inspect {MODEL}")
    assert (status, out) == (2, "") and "\n2  1 x 64" in err and "--pick 1" in err
    for choice in "--pick 2", "--kvcache --seqlen 1 --seqlen-k 64":
        shown = flashgen(f"inspect {MODEL} {choice} --json").json
        assert shown["problem"]["kvcache"] and "__global__" in shown["cuda"]


def test_verify_reports_each_problem_and_emulates_each_kernel_once(flashgen, checked):
    result = flashgen(f"verify {FILE} --json")
    assert problems(result.json) == [SIMPLE, LONGER, CAUSAL] and checked == [SIMPLE, CAUSAL]
    assert "All 3 checks passed" in result.err


def test_verify_skips_what_does_not_fit_unless_nothing_does(flashgen, checked):
    result = flashgen(f"verify {MODEL} --decode-batch 2 --json")
    assert len(result.json) == 1 and "Skipped, because it does not fit" in result.err
    status, _, err = flashgen(f"verify {MODEL} --batch 2")
    assert status == 1 and err.endswith("error: it is full\n")


def test_without_a_gpu_bench_counts_the_instructions_of_each_problem(flashgen):
    found = flashgen(f"bench {FILE} --pick 1,3 --json").json
    assert not found["measured"] and [row["case"] for row in found["counts"]] == [str(SIMPLE), str(CAUSAL)]
    *_, plain, causal = flashgen(f"bench {FILE} --pick 1,3").out.splitlines()
    assert plain.startswith("-  ") and causal.startswith("causal") and "simt" in causal


@pytest.mark.parametrize("source", [MODEL, f"{FILE} --causal"])
def test_cache_build_makes_the_problems_run_strictly_and_builds_no_other(flashgen, caches, source):
    caches[0].store_winner(winner())
    built = {row["cubin_sha256"] for row in flashgen(f"cache build {source} --json").json}
    strict, listed = Cache(caches[0].path, strict=True), problems(flashgen(f"tune {source} --dry-run --json").json)
    assert {look_up(problem, GPU, strict).binary.checksum for problem in listed} == built
    assert not list(caches[0].path.glob("kernels/mma-*"))


def test_tune_builds_a_files_problem_that_is_too_large_to_search(flashgen, caches):
    huge = dataclasses.replace(SIMPLE, batch=2**20, seqlen_q=2**16, varlen=True)
    result = flashgen(f"tune --problems '{json.dumps(huge.as_dict())}' --json")
    assert result.json == [] and "does not fit" in result.err and ": 1 attention kernel." in result.err
    assert look_up(huge, GPU, Cache(caches[0].path, strict=True)).origin == "default"


HELPERS = """--problems '{"heads": 1, "seqlen_q": 0, "head_dim": 1}'"""
MISTAKES = {
    f"tune {MODEL} {FILE}": "give one of them",
    "tune --decode-batch 8": "add --model",
    f"tune {MODEL} --decode-batch 0": "whole number of 1 or more",
    f"bench {FILE} --tensor-parallel 2": "add --model",
    f"inspect {FILE} --pick 4": "lists only 3 problems",
    "inspect --pick 2": "lists only 1 problem\n",
    f"inspect {FILE} --pick first": "whole number",
    f"verify {FILE} --head-dim 32": "none of its problems",
    f"verify {FILE} --all": "--problems does not apply, because --all",
    f"verify {MODEL} --source k.cu": "--model does not apply, because --source",
    f"bench {MODEL} --suite decode": "--model does not apply, because --suite",
    "cache build --dry-run": "unless it has --model or --problems",
    "cache build --problems missing.json": "cannot read missing.json",
    f"inspect {HELPERS}": "`flashgen cache build` takes those",
}


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_gets_one_line(flashgen, line):
    status, out, err = flashgen(line)
    assert (status, out, err.count("\n")) == (2, "", 1) and MISTAKES[line] in err


@pytest.mark.slow
def test_on_a_gpu_bench_times_a_models_problems_and_leaves_out_what_does_not_fit():
    options = "--model config.json --seqlen 8 --dtype fp16 --decode-batch 1,256m --peers none --device cuda"
    out = bench(*options.split())
    assert out.count("prefill") == out.count("decode") == 1 and out.count("(default)") == 2
    assert "Left out, because" in out and f"batch {2**28}," in out
