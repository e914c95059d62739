"""What only a new process can show."""

import contextlib
import json
import os
import pty
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from flashgen import __version__
from tests.standin import environment

FLASHGEN = [sys.executable, "-m", "flashgen"]

LOAD = """
import json, os, subprocess, sys
import ml_dtypes, numpy as np
sys.addaudithook(lambda event, details: event == "ctypes.dlsym" and details[1] == "nvrtcCreateProgram" and os._exit(99))
subprocess.Popen = None  # any compile or check would now fail
import flashgen
problem = flashgen.Problem(heads=32, kv_heads=8, seqlen_q=8192, head_dim=128, dtype="bf16", causal=True)
kernel = flashgen.load(problem, device="emu:a100")
q, kv = np.zeros((1, 3, 4, 128), ml_dtypes.bfloat16), np.ones((1, 3, 1, 128), ml_dtypes.bfloat16)
assert (kernel(q, kv, kv) == 1).all()
assert not {"optuna", "flashgen.tuning"} & set(sys.modules)
print(json.dumps([kernel.origin, kernel.config]))
"""

IMPORT = """
import os, sys
writes = []
def audit(event, details):
    if event == "os.mkdir" or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)):
        writes.append(details)
sys.addaudithook(audit)
import flashgen
assert not {"numpy", "jinja2", "cuda"} & set(sys.modules)
import flashgen.api, flashgen.cli, flashgen.doctor, flashgen.tuning
assert not writes, writes
assert not {"cuda.bindings.driver", "cuda.bindings.nvrtc", "optuna", "torch"} & set(sys.modules)
"""

HOMELESS = """
import pwd, numpy as np
def no_entry(uid): raise KeyError(uid)
pwd.getpwuid = no_entry
import flashgen
for dim in (8, 16):
    v = np.full((1, 4, 1, dim), 3, np.float32)
    print(flashgen.attention(v, v, v, device="emu:t4").mean())
"""


def run(command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options)


def test_a_second_process_loads_the_winner_and_compiles_nothing(flashgen):
    shape = "--heads 32 --kv-heads 8 --seqlen 8k --head-dim 128 --dtype bf16 --causal"
    (found,) = flashgen(f"tune {shape} --device emu:a100 --trials 2 --json").json
    child = run([sys.executable, "-W", "error", "-c", LOAD], env={**os.environ, "FLASHGEN_STRICT": "1"})
    assert child.returncode == 0, child.stderr
    assert json.loads(child.stdout) == ["estimated", found["config"]]


@pytest.mark.parametrize("settings", [{}, {"FLASHGEN_CACHE": "~/kernels"}])
def test_with_no_home_folder_a_call_warns_once_and_computes(tmp_path, settings):
    unset = "HOME", "XDG_CACHE_HOME", "FLASHGEN_CACHE"
    variables = {name: value for name, value in os.environ.items() if name not in unset} | settings
    child = run([sys.executable, "-W", "always", "-c", HOMELESS], env=variables, cwd=tmp_path)
    assert child.stdout.split() == ["3.0", "3.0"], child.stderr
    assert child.stderr.count("FlashgenWarning") == 1 and "no home folder" in child.stderr
    assert not list(tmp_path.iterdir())


def test_importing_writes_nothing_and_never_touches_cuda():
    child = run([sys.executable, "-B", "-c", IMPORT])
    assert child.returncode == 0, child.stderr


@pytest.mark.parametrize("command", [FLASHGEN, [Path(sysconfig.get_path("scripts"), "flashgen")]])
def test_both_ways_to_start_it(command, tmp_path):
    child = run([*command, "--version"], cwd=tmp_path)
    assert (child.returncode, child.stdout) == (0, f"flashgen {__version__}\n")


@pytest.mark.parametrize(("driver", "cause"), [(None, "no NVIDIA driver"), ((11, 8), "too old")])
def test_a_missing_or_old_driver_gets_one_line(driver, cause):
    child = run([*FLASHGEN, "tune", "--device", "cuda"], env=environment(driver=driver))
    (line,) = child.stderr.splitlines()
    assert child.returncode == 1 and cause in line and "install driver" in line


def test_a_reader_that_leaves_early_causes_no_traceback():
    command = [*FLASHGEN, "inspect", "--device", "emu:t4", "--head-dim", "16", "--set", "family=simt"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as child:
        child.stdout.close()
        assert len(child.stderr.readlines()) == 1  # the line that names the kernel
    assert child.returncode == 1


def test_a_terminal_gets_a_live_bar_and_stdout_only_json(tmp_path):
    screen, terminal = pty.openpty()
    shape = ["--heads", "1", "--seqlen", "16", "--head-dim", "16"]
    command = [*FLASHGEN, "tune", *shape, "--device", "emu:t4", "--trials", "2", "--cache", tmp_path, "--json"]
    variables = {**os.environ, "TERM": "xterm", "COLUMNS": "80"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=variables) as child:
        os.close(terminal)
        shown = b""
        with (
            os.fdopen(screen, "rb", buffering=0) as reader,
            contextlib.suppress(OSError),
        ):  # the end of a pty is an error
            while piece := reader.read(4096):
                shown += piece
        assert json.load(child.stdout)[0]["trials"] == 2
    assert b"\x1b[2K" in shown  # it redraws its table
    lines = re.split("[\r\n]+", re.sub(r"\x1b\[[\d;?]*[A-Za-z]", "", shown.decode()))
    assert any(re.match(r"  2/2 .* ms \(estimated\)", line) for line in lines) and any("━" in line for line in lines)
    assert all(len(line) <= 80 for line in lines if str(tmp_path) not in line)
