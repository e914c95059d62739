"""Installs vLLM, and runs the files named `*_cases.py` in one process that has it."""

import enum
import os
import pickle
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from flashgen.integrations.vllm import register
from tests.integrations.vllm.installation import ROOT, install, variables
from tests.standin import environment

REGISTRY = "vllm.v1.attention.backends.registry"


@pytest.mark.parametrize("marker", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_real_vllm_gives_the_tokens_of_transformers_and_its_layers_match_float64(marker, tmp_path):
    folder = Path(os.environ["FLASHGEN_CACHE"]).with_name("vllm")  # the workers of one run share it
    install(folder)
    options = ["-q", "-p", "no:cacheprovider", "-m", marker, "--basetemp", tmp_path, "--show-capture=no"]
    command = [sys.executable, "-m", "pytest", *options, *sorted(Path(__file__).parent.glob("*_cases.py"))]
    settings = variables(folder, environment(gpu="h100", sms=8))
    done = subprocess.run(command, env=settings, cwd=ROOT, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_entry_point_imports_nothing_heavy_and_needs_no_vllm():
    code = "import sys; from flashgen.integrations.vllm import register; register(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert "flashgen.integrations.vllm" in modules and not {"numpy", "torch", "cuda", "flashgen.api"} & set(modules)


def test_a_vllm_that_takes_no_new_names_is_left_as_it_was(monkeypatch):
    def register_backend(backend, path):
        raise TypeError(backend)

    registry = SimpleNamespace(AttentionBackendEnum=OldBackends, register_backend=register_backend)
    monkeypatch.setitem(sys.modules, REGISTRY, registry)
    register()
    assert pickle.loads(pickle.dumps([*OldBackends])) == [OldBackends.FLASH_ATTN]


class OldBackends(enum.Enum):
    FLASH_ATTN = 0
