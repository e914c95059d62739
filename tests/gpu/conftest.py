import os

import pytest

# They say what works on this machine, so unlike a user's other settings they hold for these tests.
_MACHINE = {name: os.environ[name] for name in ("FLASHGEN_SKIP_FAMILIES", "FLASHGEN_NVRTC") if name in os.environ}


@pytest.fixture(autouse=True)
def _machine_settings(monkeypatch):
    for name, value in _MACHINE.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def unchecked(monkeypatch):
    """For a test that judges many kernels itself. The check before first use would start a process for each, and
    would put another family in the place of a wrong kernel."""
    monkeypatch.setenv("FLASHGEN_VERIFY", "0")
