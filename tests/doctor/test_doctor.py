import contextlib
import dataclasses
import io
import json
import re
import subprocess
import sys

import pytest

from flashgen import cli
from flashgen.compiler import compile_source
from flashgen.doctor import has_no_gpu, instructions, probes
from flashgen.problem import Problem
from tests.standin import environment, on_standin
from tests.tuning.faults import compile_with_fault

SMALL = Problem(heads=1, seqlen_q=16, head_dim=16)

SIMT_ONLY = """
from flashgen import cli
from flashgen.doctor import probes
probes.families = lambda kind, gpu: ["simt"]  # the others are slow to emulate
cli.main()
"""


def doctor(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        status = cli.run(["doctor", *map(str, arguments)])
    return status, out.getvalue(), err.getvalue()


def doctor_process(*arguments, **machine):
    command = [sys.executable, "-c", SIMT_ONLY, "doctor", *arguments]
    return subprocess.run(command, env=environment(**machine), capture_output=True, text=True)


def test_without_a_gpu_it_says_so_and_probes_the_emulator(tmp_path):
    child = doctor_process("--cache", tmp_path / "cache", driver=None)
    assert child.returncode == 0 and "No GPU found" in child.stderr, child.stdout + child.stderr
    for start in ("warning driver: no NVIDIA", "ok      NVRTC", "ok      GPU: emu:h100", "ok      simt family, back"):
        assert f"\n{start}" in f"\n{child.stdout}"
    assert "6 checks passed, none failed, 1 gave a warning" in child.stdout and "No GPU was tested" in child.stdout
    assert f"{tmp_path / 'cache'} is writable, and holds 0 winners" in child.stdout and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("driver", "cause", "remedy"),
    [((11, 8), "too old", "install driver 580"), ((12, 4), "does not fit a CUDA 12", "nvidia-cuda-nvrtc-cu12")],
)
def test_an_old_driver_fails_with_the_remedy(driver, cause, remedy):
    child = doctor_process("--json", driver=driver)
    assert (child.returncode, json.loads(child.stdout)["first_failure"]) == (1, "driver")
    assert re.match(f"error: .*{cause}.*{remedy}", child.stderr.splitlines()[-1])


@on_standin(gpus=0)
def test_a_driver_that_shows_no_gpu_is_no_fault():
    assert has_no_gpu()


@on_standin()
def test_a_report_on_a_sound_gpu(tmp_path):
    probes.PROBLEMS = [SMALL, dataclasses.replace(SMALL, backward=True)]
    status, out, err = doctor("--report", tmp_path / "report.json", "--json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert (status, report["first_failure"], report["device"], json.loads(out)) == (0, None, "cuda:0", report), err
    assert report["versions"]["driver"] == "13.0" and {"flashgen", "nvrtc", "python"} <= set(report["versions"])
    kernels = [form.name for form in instructions.INSTRUCTION_PROBES if 80 in form.capabilities]
    kernels += ["simt family", "mma family", "simt family, backward", "mma family, backward"]
    names = ["driver", "NVRTC", "GPU", "cache", "driver calls", *kernels]
    statuses = [(finding["name"], finding["status"]) for finding in report["findings"]]
    skipped = [("PyTorch side stream", "skipped"), ("PyTorch graph replay", "skipped")]
    assert statuses == [(name, "ok") for name in names] + skipped
    for finding in report["findings"][5:-2]:
        assert finding["error_ratio"] <= 1 and finding["seed"] and "__global__" in finding["source"]


@on_standin()
def test_a_gpu_that_differs_from_the_emulator_is_named_by_its_first_form(tmp_path):
    def compile_unfaithfully(source, target):
        """The stand-in runs the cubin, and the emulator the PTX."""
        cubin = compile_source(source.replace(".trans.", "."), target).cubin
        return dataclasses.replace(compile_source(source, target), cubin=cubin)

    probes.PROBLEMS, probes.compile_source = [SMALL], compile_unfaithfully
    status, out, err = doctor("--report", tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    form, family = (finding for finding in report["findings"] if finding["status"] == "failed")
    assert (status, form["name"], family["name"]) == (1, "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16", "mma family")
    assert report["first_failure"] == form["name"] and form["name"] in err.splitlines()[-1]
    assert form["error_ratio"] > 1 and family["error_ratio"] > 1 and form["name"] in form["source"]
    assert re.search(r"FAILED  ldmatrix.*word 0 of thread 0 .* on the emulator", out)
    assert out.count("the probe `mma family` failed") == len(probes.pytorch.SCENARIOS)


@pytest.mark.parametrize(("fault", "words"), [("crash", "bounds"), ("hang", "taken to hang")])
def test_a_probe_that_crashes_or_hangs_does_not_stop_the_next(monkeypatch, tmp_path, fault, words):
    def compile_badly(source, target):
        return compile_source(source, target) if "mma.sync" in source else compile_with_fault(fault, source, target)

    limits = iter([120, 1 if fault == "hang" else 120, 120])
    monkeypatch.setattr(probes, "deadline", lambda device: next(limits))
    monkeypatch.setattr(probes, "compile_source", compile_badly)
    monkeypatch.setattr(probes, "PROBLEMS", [SMALL])
    (tmp_path / "file").touch()
    status, out, err = doctor("--device", "emu:t4", "--cache", tmp_path / "file" / "cache")
    *_, cache, _, simt, mma = out.splitlines()
    assert cache.startswith("warning cache: cannot write")
    assert simt.startswith("FAILED  simt") and words in simt and mma.startswith("ok      mma")
    assert status == 1 and "`simt family`" in err and "--report FILE" in err
