import pytest

from tests.runtime.cases import EMULATED


@pytest.fixture(autouse=True)
def _on_the_emulator(monkeypatch):
    """CPU tensors run there, and skip the check before a kernel's first use, which starts a process."""
    monkeypatch.setenv("FLASHGEN_DEVICE", EMULATED)
    monkeypatch.setenv("FLASHGEN_VERIFY", "0")
import pytest
import torch

from flashgen.runtime.dispatch import Dispatcher


@pytest.fixture
def emulated(monkeypatch):
    """CPU tensors go to an emulated GPU, with no check before a kernel's first use, and random ones repeat."""
    monkeypatch.setenv("FLASHGEN_DEVICE", "emu:a100")
    monkeypatch.setenv("FLASHGEN_VERIFY", "0")
    torch.manual_seed(0)


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each call that reaches the runtime, with the function's name under "function"."""
    seen, call = [], Dispatcher.call

    def watched(self, arguments):
        seen.append({"function": self.function.name} | dict(arguments))
        return call(self, arguments)

    monkeypatch.setattr(Dispatcher, "call", watched)
    return seen
