"""Using flashgen from outside. The tests and `make` share this, so it names only what is public."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
from typer.testing import CliRunner

from flashgen.cli import app
from tests.standin import environment, environment_for_c

DTYPES = {
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "tf32": np.float32,
    "fp32": np.float32,
    "fp8": ml_dtypes.float8_e4m3fn,
}
EXPORT = "--name my_attn -o attn"


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def standin():
    """The environment of a machine with one T4, which `emu:t4` stands for."""
    return environment(gpu="t4", gpus=1, l2_bytes=4096)


def command(line):
    """What a command prints with --json. One that names `cuda:0` runs in a child, on the stand-in driver."""
    words = [*shlex.split(line), "--json"]
    if "cuda:0" in words:
        return json.loads(run(sys.executable, "-m", "flashgen", *words, env=standin()))
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def example_outputs(program, header, gpu):
    """Build a program with the export in attn/, run it on the stand-in, and sample each array that it writes."""
    run("gcc", "-std=c99", "-Wall", "-Werror", "-Iattn", "-o", "example", program, "attn/my_attn.c", "-ldl")
    printed = run("./example", ".", env=environment_for_c(gpu=gpu))
    samples = {}
    for name in re.findall(r"^(\w+): ", printed, re.MULTILINE):
        dtype = re.search(rf"\*{name};  // (\w+)", Path(header).read_text())[1]
        values = np.fromfile(f"{name}.out", DTYPES[dtype]).astype(float)
        samples[name] = values[np.linspace(0, len(values) - 1, 48).astype(int)].tolist()
    return samples


def trial_logs(cache):
    """Each log's lines, by its path within the cache."""
    return {
        path.relative_to(cache).as_posix(): [json.loads(line) for line in path.read_text().splitlines()]
        for path in sorted(cache.glob("trials/*/*.jsonl"))
    }


def inspect_trial(problem, trial, emit="cuda"):
    pins = ",".join(f"{knob}={value}".lower() for knob, value in trial["config"].items())
    return command(f"inspect {problem} --set {pins} --emit {emit}")
