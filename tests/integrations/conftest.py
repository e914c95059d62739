import pytest

from tests.runtime.cases import EMULATED


@pytest.fixture(autouse=True)
def _on_the_emulator(monkeypatch):
    """CPU tensors run there, and skip the check before a kernel's first use, which starts a process."""
    monkeypatch.setenv("FLASHGEN_DEVICE", EMULATED)
    monkeypatch.setenv("FLASHGEN_VERIFY", "0")
