"""Rehearsals of .ci/gpu against the stand-in driver."""

import csv
import importlib
import json
import os
import runpy
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from flashgen.bench.suites import standard_problem
from flashgen.gpus import GPUS
from flashgen.kernels import variants
from tests.bench.test_command import DOUBLES
from tests.standin import environment

SCRIPT = Path(__file__).parents[2] / ".ci" / "gpu"


def rehearse(folder, *arguments, sanitizer=None, peers=False, **options):
    """The exit status, and the latest outcome of each stage as the archive has it. `sanitizer` is a shell script."""
    tools = folder / "bin"
    tools.mkdir(exist_ok=True)
    if sanitizer:
        (tools / "compute-sanitizer").write_text(f"#!/bin/sh\n{sanitizer}\n")
        (tools / "compute-sanitizer").chmod(0o755)
    variables = {**environment(gpus=1, l2_bytes=1024, sms=4, **options), "PATH": str(tools), "CUDA_HOME": str(folder)}
    if peers:
        variables["PYTHONPATH"] = os.pathsep.join([str(DOUBLES), variables["PYTHONPATH"]])
    done = subprocess.run([sys.executable, SCRIPT, folder, "--tiny", *arguments], env=variables, cwd=folder)
    lines = map(json.loads, archived(folder, "summary.jsonl").splitlines())
    return done.returncode, {line["stage"]: line["outcome"] for line in lines}


def archived(folder, name):
    with tarfile.open(folder / "flashgen-gpu.tar.gz") as tar:
        return tar.extractfile(f"flashgen-gpu/{name}").read().decode()


@pytest.mark.slow
def test_a_rehearsal_with_peers(tmp_path):
    outcomes = {"sanitizer": "tool missing", "bench": "passed", "backward": "passed"}
    assert rehearse(tmp_path, *outcomes, peers=True) == (0, outcomes)
    assert "nothing was checked" in archived(tmp_path, "sanitizer.log")
    assert "geometric mean of 1 of 1" in archived(tmp_path, "bench.txt")
    assert "The target for an H100 is 0.90" in archived(tmp_path, "backward.txt")


def test_the_limits_of_the_stages():
    limits = runpy.run_path(SCRIPT)["LIMITS"]
    assert max(limits.values()) < 8 * 60 and sum(limits.values()) < 24.5 * 60


@pytest.mark.parametrize("gpu", ["t4", "h100"])
def test_the_full_stages_take_both_passes_and_name_tests_that_exist(gpu, monkeypatch):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    stages = importlib.import_module("gpu_stages")
    problems = stages.Problems(GPUS[gpu], tiny=False)
    for listed in problems.plain(), problems.featured(), problems.to_tune():
        assert [problem.backward for problem in listed[:2]] == [False, True]
    assert problems.suite("backward").problems.keys() | problems.suite("video").problems.keys() <= set(
        problems.to_tune()
    )
    assert all((SCRIPT.parents[1] / "tests" / "gpu" / name).exists() for name in stages.INTEGRATION_TESTS)


def test_the_tables_vary_the_knobs_that_have_no_published_gain(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    subspace, most = importlib.import_module("gpu_table").subspace, importlib.import_module("gpu_stages").TABLE_CONFIGS
    gpu = GPUS["h100"]
    _, chosen = subspace(variants(standard_problem(gpu, 64, False, 1024), gpu), most)
    assert 2 * len(chosen) <= 300
    for knob in ("late_wait", "lazy_rescale", "persistent", "cluster", "polynomial_eighths"):
        assert {variant.config[knob] for variant in chosen[:10]} == set(chosen[0].space[knob])


def test_a_stage_that_hangs_is_ended_and_one_that_fails_stops_no_other(tmp_path):
    status, outcomes = rehearse(tmp_path, "sanitizer", "--seconds", "2", sanitizer="while :; do /bin/sleep 1; done")
    assert (status, outcomes) == (1, {"sanitizer": "timed out"})
    status, outcomes = rehearse(tmp_path, "smoke", "table", driver=None)
    assert (status, outcomes) == (1, {"sanitizer": "timed out", "smoke": "failed", "table": "failed"})
    assert "no NVIDIA driver" in archived(tmp_path, "table.log")


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["a100", "h100"])
def test_every_stage_passes_and_a_second_run_repeats_no_work(gpu, tmp_path):
    sanitizer = f'echo "tool $4"; while [ "$1" != "{sys.executable}" ]; do shift; done; exec "$@"'
    stages = list(runpy.run_path(SCRIPT)["LIMITS"])
    assert rehearse(tmp_path, "--seconds", "1800", sanitizer=sanitizer, gpu=gpu) == (0, dict.fromkeys(stages, "passed"))
    assert "tool racecheck" in archived(tmp_path, "sanitizer.log")
    assert "(measured)" in archived(tmp_path, "bench.txt")
    assert "kvcache-page4: passed" in archived(tmp_path, "smoke.log")
    assert "kvcache-page4" in archived(tmp_path, "sanitizer.log")
    assert "GB/s" in archived(tmp_path, "decode.txt") and "key-padding mask" in archived(tmp_path, "models.txt")
    assert "backward: passed" in archived(tmp_path, "smoke.log") and "backward, " in archived(tmp_path, "sanitizer.log")
    assert "(measured)" in archived(tmp_path, "backward.txt") and "test_training" in archived(
        tmp_path, "integrations.log"
    )
    assert [cell["problem"]["backward"] for cell in json.loads(archived(tmp_path, "video.json"))["cells"]] == [
        False,
        True,
    ]
    rows = list(csv.DictReader(archived(tmp_path, "table-2.csv").splitlines()))
    assert len(rows) == json.loads(archived(tmp_path, "table-2.json"))["configs"]
    assert all(float(row["measured_ms"]) > 0 for row in rows)

    names = "tune.log", "bench.log", "bench.json", "backward.json", "decode.json", "video.json", "table-1.jsonl"
    before = [archived(tmp_path, name) for name in names]
    assert rehearse(tmp_path, *stages[stages.index("tune") :], gpu=gpu)[0] == 0
    assert [archived(tmp_path, name) for name in names] == before


@pytest.mark.slow
def test_a_stage_that_runs_out_of_time_goes_on_later(tmp_path):
    assert rehearse(tmp_path, "table", "--seconds", "10") == (0, {"table": "unfinished"})
    assert rehearse(tmp_path, "table") == (0, {"table": "passed"})


@pytest.mark.slow
def test_a_sanitizer_that_finds_an_error_fails_its_stage(tmp_path):
    assert rehearse(tmp_path, "sanitizer", sanitizer='[ "$4" != synccheck ]') == (1, {"sanitizer": "failed"})
