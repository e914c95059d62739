"""Rehearsals of .ci/gpu against the stand-in driver."""

import csv
import json
import os
import re
import subprocess
import sys
import tarfile
import time
import venv

import pytest
from timing_tables import read_table

from flashgen.cache import Cache
from flashgen.errors import ArgumentError
from flashgen.hardware_run.checks import INTEGRATION_TESTS
from flashgen.hardware_run.command import LIMITS, archive
from flashgen.hardware_run.layout import ROOT
from flashgen.hardware_run.publish import publish
from tests.bench.test_command import DOUBLES
from tests.hardware_run.test_publish import checkout
from tests.standin import environment

SCRIPT = ROOT / ".ci" / "gpu"
# What a stock image for a GPU has of flashgen's needs, but with PyTorch for the CPU, and with no CuPy, JAX or Triton.
STOCK_PACKAGES = (
    "torch==2.13.0 transformers==5.17.0 cuda-bindings==13.0.3 nvidia-cuda-nvrtc==13.0.88 hypothesis jinja2 "
    "matplotlib ml_dtypes numpy pygments pytest pytest-timeout pytest-xdist pyyaml rich tqdm typer"
)
WGMMA_ATTENTION = r"(?s)\A(?=.*\.entry attention_)(?=.*wgmma\.mma_async)"
PASSING_SANITIZER = 'echo "tool $4"; while [ "$2" != -m ]; do shift; done; exec "$@"'


def start(folder, *arguments, python=sys.executable, sanitizer=None, settings=(), **options):
    """`sanitizer` is a shell script."""
    tools = folder / "bin"
    tools.mkdir(exist_ok=True)
    if sanitizer:
        (tools / "compute-sanitizer").write_text(f"#!/bin/sh\n{sanitizer}\n")
        (tools / "compute-sanitizer").chmod(0o755)
    variables = environment(gpus=1, l2_bytes=1024, sms=4, **options) | dict(settings)
    path = [str(tools), *(["/usr/bin", "/bin"] if sanitizer else [])]
    variables |= {"PATH": os.pathsep.join(path), "CUDA_HOME": str(folder)}
    return subprocess.Popen([python, SCRIPT, folder, "--tiny", *arguments], env=variables, cwd=folder)


def rehearse(folder, *arguments, **options):
    """The exit status, and the latest outcome of each stage as the archive has it."""
    status = start(folder, *arguments, **options).wait()
    return status, {line["stage"]: line["outcome"] for line in summary(folder)}


def summary(folder):
    return list(map(json.loads, archived(folder, "summary.jsonl").splitlines()))


def archived(folder, name):
    with tarfile.open(folder / "flashgen-gpu.tar.gz") as tar:
        return tar.extractfile(f"flashgen-gpu/{name}").read().decode()


def trial_families(folder, cache):
    """Of each search."""
    logs = (folder / "flashgen-gpu" / cache).glob("trials/*/*")
    return {log.name: [json.loads(line)["config"]["family"] for line in log.read_text().splitlines()] for log in logs}


@pytest.fixture(scope="module")
def stock_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    venv.create(folder, with_pip=True)
    for packages in STOCK_PACKAGES, "--no-deps optuna colorlog platformdirs":
        subprocess.run([folder / "bin/pip", "install", "--quiet", *packages.split()], check=True)
    return folder / "bin/python"


def test_with_no_package_installed_it_says_so_and_leaves_an_archive(tmp_path):
    venv.create(tmp_path / "bare")
    outcomes = {"probe": "tool missing", "headline": "tool missing"}
    assert rehearse(tmp_path, "headline", python=tmp_path / "bare/bin/python", settings={"PYTHONPATH": ""}) == (
        0,
        outcomes,
    )
    assert re.fullmatch(r"No module named '\w+', so this stage did not run.*\n", archived(tmp_path, "headline.log"))

    real = subprocess.run([sys.executable, SCRIPT, tmp_path], capture_output=True, text=True)
    assert real.returncode == 2 and "holds a run with --tiny: name another" in real.stderr


def test_a_stage_that_fails_stops_no_other(tmp_path):
    assert rehearse(tmp_path, "table", driver=None) == (1, {"probe": "failed", "table": "failed"})
    assert "no NVIDIA driver" in archived(tmp_path, "table.log")


@pytest.mark.slow
def test_on_a_stock_image_every_stage_passes_and_a_second_run_repeats_no_work(stock_python, tmp_path):
    machine = {"python": stock_python, "gpu": "h100"}
    outcomes = dict.fromkeys(LIMITS, "passed") | dict.fromkeys(("tests", "integrations"), "tool missing")
    assert rehearse(tmp_path, "--seconds", "1800", sanitizer=PASSING_SANITIZER, **machine) == (0, outcomes)
    tests = archived(tmp_path, "tests.log")
    assert "test_device.py: passed" in tests and "test_export.py: passed" in tests
    assert "test_cupy.py: tool missing" in tests and "test_jax.py: tool missing" in tests
    files = re.findall(r"^(test_\w+\.py): ", archived(tmp_path, "integrations.log"), re.MULTILINE)
    assert files == list(INTEGRATION_TESTS)
    assert "tool racecheck" in archived(tmp_path, "sanitizer.log")
    for log in "smoke.log", "sanitizer.log":
        assert "kvcache-page4" in archived(tmp_path, log) and "backward" in archived(tmp_path, log)

    searches = trial_families(tmp_path, "cache")
    assert len(searches) == 6 and all(len(families) > 3 for families in searches.values())
    assert all({"wgmma", "mma"} == set(families) for name, families in searches.items() if "kvcache" not in name)
    assert archived(tmp_path, "headline.txt").count("(measured)") == 2
    assert "GB/s" in archived(tmp_path, "decode.txt") and "key-padding mask" in archived(tmp_path, "models.txt")
    assert archived(tmp_path, "flex.txt").count("score_mod") == 2
    assert "1 of 6x8 + 2 of 1x5" in archived(tmp_path, "serving.txt")
    assert [len(line["targets"]) for line in summary(tmp_path) if line["stage"] == "models"] == [1]
    rows = list(csv.DictReader(archived(tmp_path, "table-2.csv").splitlines()))
    assert len(rows) == json.loads(archived(tmp_path, "table-2.json"))["configs"]
    assert all(float(row["measured_ms"]) > 0 for row in rows)

    names = "headline.log", "tune.log", "bench.log", "bench.json", "backward.json", "video.json", "table-1.jsonl"
    before, stages = [archived(tmp_path, name) for name in names], list(LIMITS)
    assert rehearse(tmp_path, "headline", *stages[stages.index("tune") :], "--seconds", "600", **machine)[0] == 0
    assert [archived(tmp_path, name) for name in names] == before
    assert_only_its_provenance_keeps_it_out(tmp_path)


def assert_only_its_provenance_keeps_it_out(folder):
    work, root = folder / "flashgen-gpu", checkout(folder)
    for edit, refusal in (('"tiny": true', "with --tiny"), (r'(?<=per_second": )[^,]+', "too few for a GPU")):
        with pytest.raises(ArgumentError, match=f"rehearsal.*{refusal}"):
            publish([archive(work)], root)
        for path in work / "summary.jsonl", work / "machines.jsonl":
            path.write_text(re.sub(edit, '"tiny": false' if "tiny" in edit else "1e13", path.read_text()))
    publish([archive(work)], root)
    assert sum(path.is_relative_to(root) for path, _ in Cache(root / "tuned").winners("*/*")) == 6
    tables = root.glob("benchmarks/tables/*/*.csv")
    assert [len(read_table(path).times_ms) for path in tables] == [2, 2]  # one switch is left free
    assert "(measured)" in (root / "docs/speed.md").read_text()


@pytest.mark.slow
def test_on_a_stock_image_a_family_that_hangs_costs_seconds_once(stock_python, tmp_path):
    machine = {"python": stock_python, "gpu": "h100", "hang": WGMMA_ATTENTION}
    outcomes = dict.fromkeys(LIMITS, "passed") | dict.fromkeys(("tests", "integrations"), "tool missing")
    outcomes["probe"] = "failed"
    assert rehearse(tmp_path, "--seconds", "1800", sanitizer=PASSING_SANITIZER, **machine) == (1, outcomes)
    assert archived(tmp_path, "headline.txt").count(" mma (measured)") == 2
    searches = trial_families(tmp_path, "cache-without-wgmma")
    assert len(searches) == 6 and all(set(families) == {"mma"} and len(families) > 3 for families in searches.values())
    assert not list(tmp_path.glob("flashgen-gpu/cache/winners/*/*"))

    assert rehearse(tmp_path, "headline", **machine) == (1, outcomes)
    waits = {stage: re.findall(r"FAILED.*after (\d+) s", archived(tmp_path, f"{stage}.log")) for stage in LIMITS}
    assert waits.pop("probe") == ["10", "10"] and not any(waits.values())


@pytest.mark.slow
def test_the_headline_is_timed_beside_peers_on_an_exclusive_gpu_even_without_optuna(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['optuna'] = None")
    settings = {"PYTHONPATH": os.pathsep.join(map(str, [DOUBLES, tmp_path, ROOT])), "FLASHGEN_SKIP_FAMILIES": "wgmma"}
    outcomes = dict.fromkeys(("headline", "tune", "sanitizer"), "tool missing")
    outcomes |= dict.fromkeys(("probe", "bench", "backward"), "passed")
    assert rehearse(tmp_path, *outcomes, settings=settings, gpu="h100", exclusive=True) == (0, outcomes)
    assert "wgmma" not in archived(tmp_path, "probe.log")
    assert archived(tmp_path, "headline.txt").count(" mma (default)") == 2
    assert "nothing was checked" in archived(tmp_path, "sanitizer.log")
    assert "geometric mean of 1 of 1" in archived(tmp_path, "bench.txt")
    assert "The target for an H100 is 0.90" in archived(tmp_path, "backward.txt")


@pytest.mark.slow
def test_a_stage_that_runs_out_of_time_goes_on_later(tmp_path):
    assert rehearse(tmp_path, "table", "--seconds", "15")[1]["table"] == "unfinished"
    assert rehearse(tmp_path, "table", "--seconds", "600") == (0, {"probe": "passed", "table": "passed"})


@pytest.mark.slow
def test_a_sanitizer_that_finds_an_error_fails_its_stage_and_sigterm_leaves_the_traceback(tmp_path):
    assert rehearse(tmp_path, "sanitizer", sanitizer='[ "$4" != synccheck ]')[1]["sanitizer"] == "failed"

    command = start(tmp_path, "sanitizer", sanitizer="touch $CUDA_HOME/started; exec sleep 600")
    while not (tmp_path / "started").exists():
        assert command.poll() is None
        time.sleep(0.1)
    command.terminate()
    assert command.wait(30) == 1 and "in sanitizer" in archived(tmp_path, "sanitizer.log")
