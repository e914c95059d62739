"""The PyTorch probes, on CPU tensors and the emulator, with doubles for streams and graphs."""

import contextlib
import sys
from types import SimpleNamespace

import pytest

from flashgen.cache import Cache
from flashgen.devices import open_device
from flashgen.doctor import pytorch


@pytest.fixture
def run_scenario(monkeypatch):
    import torch

    def nothing(*arguments):
        return None

    doubles = {
        "is_available": lambda: True,
        "set_device": nothing,
        "synchronize": nothing,
        "Stream": nothing,
        "stream": contextlib.nullcontext,
        "graph": contextlib.nullcontext,
        "CUDAGraph": lambda: SimpleNamespace(replay=nothing),  # as if every launch escaped the capture
    }
    for name, double in doubles.items():
        monkeypatch.setattr(torch.cuda, name, double)
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)
    monkeypatch.setattr(torch, "ones", lambda *sizes, device: torch.zeros(1, 1))
    monkeypatch.setenv("FLASHGEN_VERIFY", "0")  # the probe sets it, and this puts it back
    return lambda name: pytorch.run_scenario(open_device("emu:a100"), name, Cache())


def test_a_call_that_follows_its_inputs_passes(run_scenario):
    finding = run_scenario("PyTorch side stream")
    assert finding.status == "ok" and 0 < finding.error_ratio <= 1


def test_a_launch_that_escapes_the_capture_fails(run_scenario):
    finding = run_scenario("PyTorch graph replay")
    assert finding.status == "failed" and finding.error_ratio > 1


def test_without_pytorch_they_are_skipped(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    finding = pytorch.run_scenario(open_device("emu:a100"), "PyTorch side stream", Cache())
    assert (finding.status, finding.detail) == ("skipped", "PyTorch is not installed")
