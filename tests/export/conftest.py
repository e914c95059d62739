import pytest

from flashgen import checking
from tests.cli.conftest import caches, flashgen  # noqa: F401


@pytest.fixture
def passing_check(monkeypatch):
    """For tests of what is written. The kernels themselves are checked elsewhere."""
    monkeypatch.setenv("FLASHGEN_VERIFY", "0")
    monkeypatch.setattr(checking, "verify", lambda *given, **options: checking.Verdict(True, "full", "emulator"))
