import json
import sys

import pytest

from flashgen.models import read_model


@pytest.fixture
def ask(tmp_path):
    """Reads a config, given as a dict or as the file's bytes."""

    def read(config):
        path = tmp_path / "config.json"
        path.write_bytes(config if isinstance(config, bytes) else json.dumps(config).encode())
        return read_model(str(path))

    return read


@pytest.fixture
def read(ask, monkeypatch):
    """The same where neither library is installed, so that the keys are read."""
    for library in ("transformers", "diffusers"):
        monkeypatch.setitem(sys.modules, library, None)
    return ask
