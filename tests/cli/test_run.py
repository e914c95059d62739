"""`flashgen run` is Python, with the drop-in installed."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

RUN = sys.executable, "-m", "flashgen", "run"

SURROUNDINGS = """
import os, signal, sys, warnings
print(sys.argv, sys.path, __name__, __file__, __spec__ and __spec__.name, sys.modules["__main__"].__file__, input())
print([signal.getsignal(number) for number in signal.Signals], sys.stdout.errors, sys.stdout.line_buffering)
print(os.environ.get("CUSTOMIZED"), getattr(sys.modules.get("sitecustomize"), "MINE"), {"numpy"} & set(sys.modules))
warnings.warn("as usual")
sys.stdout.flush()
"""

CHILDREN = """
import importlib.util, multiprocessing, subprocess, sys
def found(_=None):
    return [bool(importlib.util.find_spec(name)) for name in ("flash_attn", "flash_attn_interface")]
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(found(), *pool.map(found, [0]), flush=True)
    subprocess.run([sys.executable, "-c", "import program; print(program.found())"])
"""


@pytest.fixture
def start(tmp_path):
    """Saves a program, and runs a command in its folder. The user has a `sitecustomize` of their own."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import os\nMINE = os.environ['CUSTOMIZED'] = 'yes'\n")
    path = os.pathsep.join([str(Path(__file__).parents[2]), str(tmp_path / "site")])

    def run(program, *command, **variables):
        (tmp_path / "program.py").write_text(program)
        variables = os.environ | {"PYTHONPATH": path, "FLASHGEN_DEVICE": "emu:a100"} | variables
        result = subprocess.run(command, cwd=tmp_path, env=variables, input="typed", capture_output=True, text=True)
        return result.returncode, result.stdout, result.stderr

    return run


@pytest.mark.parametrize(
    ("line", "ending", "status"),
    [
        ("program.py -h --no-fa3 -- -m x", "raise KeyError('lost')", 1),
        ("-m program --help -m", "sys.exit(7)", 7),
        pytest.param("program.py", "os.kill(os.getpid(), signal.SIGTERM)", -signal.SIGTERM, marks=pytest.mark.slow),
        pytest.param("program.py", "raise KeyboardInterrupt", -signal.SIGINT, marks=pytest.mark.slow),
        pytest.param("absent.py", "", 2, marks=pytest.mark.slow),
        pytest.param("-m absent", "", 1, marks=pytest.mark.slow),
    ],
)
def test_a_program_cannot_tell_it_from_python(start, line, ending, status):
    ours, pythons = (start(SURROUNDINGS + ending, *command, *line.split()) for command in (RUN, [sys.executable]))
    assert ours == pythons and ours[0] == status
    assert "absent" in line or "yes yes set()" in ours[1]


@pytest.mark.parametrize("flags", [[], pytest.param(["--no-fa3"], marks=pytest.mark.slow)], ids=str)
def test_child_processes_get_the_drop_in(start, flags):
    found = [True, not flags]
    assert start(CHILDREN, *RUN, *flags, "program.py") == (0, f"{found} {found}\n{found}\n", "")


@pytest.mark.slow
def test_a_python_without_flashgen_starts_as_usual(start, tmp_path):
    program = """
import os, subprocess, sys, venv
venv.create("other")
startup, _, site = os.environ["PYTHONPATH"].split(os.pathsep)
os.environ["PYTHONPATH"] = os.pathsep.join([startup, site])
code = "import importlib.util, sitecustomize; print(importlib.util.find_spec('flash_attn'), sitecustomize.MINE)"
subprocess.run(["other/bin/python", "-c", code])
"""
    assert start(program, *RUN, "program.py") == (0, "None yes\n", "")


@pytest.mark.slow
def test_torchruns_workers_get_the_drop_in(start):
    program = "import os, flash_attn\nos.write(1, f'{os.environ[\"RANK\"]}:{flash_attn.__version__} '.encode())"
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    status, out, err = start(program, *RUN, *torchrun.split(), "--local-addr", "127.0.0.1", "program.py")
    assert (status, sorted(out.split())) == (0, ["0:2.8.4", "1:2.8.4"]), err


TRAINING = """
import torch
from flash_attn import flash_attn_func, flash_attn_varlen_qkvpacked_func, flash_attn_with_kvcache
from flash_attn.bert_padding import pad_input, unpad_input

def check(out, q, k, v, mask):
    exact = torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), mask)
    torch.testing.assert_close(out, exact.transpose(1, 2) * mask.any(-1).view(-1, out.shape[1], 1, 1))
    return exact.transpose(1, 2)

torch.manual_seed(0)
qkv, causal = torch.randn(2, 9, 3, 2, 16, requires_grad=True), torch.ones(9, 9).bool().tril()
out = flash_attn_func(*qkv.unbind(2), causal=True)
exact = check(out, *qkv.unbind(2), causal)
torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), qkv) for x in (out, exact)))

with torch.no_grad():
    real = torch.arange(9) >= torch.tensor([[0], [3]])
    rows, indices, offsets, longest, _ = unpad_input(qkv, real)
    out = pad_input(flash_attn_varlen_qkvpacked_func(rows, offsets, longest, causal=True), indices, 2, 9)
    check(out, *qkv.unbind(2), causal & real[:, None, None])

    cache = torch.zeros(2, 2, 9, 2, 16)
    for step in range(3):
        q, k, v = qkv[:, step : step + 1].unbind(2)
        out = flash_attn_with_kvcache(q, *cache, k, v, cache_seqlens=step, causal=True)
        check(out, q, *qkv.unbind(2)[1:], causal[step : step + 1])
print("done")
"""
NO_COMPILER = """
import os, sys
sys.addaudithook(lambda event, details: event == "ctypes.dlsym" and details[1] == "nvrtcCreateProgram" and os._exit(99))
"""


@pytest.mark.slow
def test_a_script_that_was_recorded_and_tuned_compiles_nothing(start, tmp_path):
    done, tuned = (0, "done\n", ""), {"FLASHGEN_CACHE": str(tmp_path / "tuned")}
    assert start(TRAINING, *RUN, "program.py", FLASHGEN_RECORD="calls.jsonl", FLASHGEN_VERIFY="0") == done
    status, _, err = start(TRAINING, *RUN, "program.py", FLASHGEN_STRICT="1", **tuned)
    assert status == 1 and "FLASHGEN_STRICT" in err

    status, _, err = start("", *RUN[:-1], "tune", "--problems", "calls.jsonl", "--trials", "1", **tuned)
    assert status == 0, err
    built = sorted(tmp_path.glob("tuned/kernels/*"))
    (tmp_path / "site/sitecustomize.py").write_text(NO_COMPILER)
    assert start(TRAINING, *RUN, "program.py", FLASHGEN_STRICT="1", **tuned) == done
    assert sorted(tmp_path.glob("tuned/kernels/*")) == built
    assert start(TRAINING, *RUN, "program.py", FLASHGEN_CACHE=str(tmp_path / "empty"))[0] == 99


def test_a_command_in_the_scripts_place_is_explained(flashgen, tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    for name in "python3", "torchrun":
        (tmp_path / "bin" / name).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(os, "execve", None)
    assert "takes the place of python: leave it out" in flashgen("run python3 train.py").err
    assert f"name it as {tmp_path}/bin/torchrun" in flashgen("run torchrun train.py").err
