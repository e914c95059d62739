import pytest
import torch

from flashgen import api
from flashgen.runtime.dispatch import Dispatcher
from tests.runtime.cases import EMULATED


@pytest.fixture(autouse=True)
def _on_the_emulator(monkeypatch):
    """CPU tensors run there, and skip the check before a kernel's first use, which starts a process."""
    monkeypatch.setenv("FLASHGEN_DEVICE", EMULATED)
    monkeypatch.setenv("FLASHGEN_VERIFY", "0")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def calls(monkeypatch):
    """The arguments and defaults of each call that reaches the runtime, with the function's name under "function"."""
    seen, call = [], Dispatcher.call

    def watched(self, arguments):
        name = self.function.name
        seen.append({"function": name, **getattr(api, name).__kwdefaults__, **arguments})
        return call(self, arguments)

    monkeypatch.setattr(Dispatcher, "call", watched)
    return seen
