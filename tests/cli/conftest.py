import json
import shlex
from typing import NamedTuple

import pytest

from flashgen import cli
from flashgen.checking import Verdict
from flashgen.tuning import search
from tests.cache.records import empty_caches


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def caches(tmp_path, monkeypatch):
    cache, shipped = empty_caches(tmp_path, monkeypatch)
    monkeypatch.setenv("FLASHGEN_CACHE", str(cache.path))
    return cache, shipped


@pytest.fixture
def flashgen(caches, capsys, monkeypatch, tmp_path):
    """Runs a command line in this process: in an empty folder, with empty caches, on an emulated A100."""
    monkeypatch.setenv("FLASHGEN_DEVICE", "emu:a100")
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.chdir(tmp_path)
    return lambda line: Result(cli.run(shlex.split(line)), *capsys.readouterr())


@pytest.fixture
def passing_check(monkeypatch):
    monkeypatch.setattr(search, "verify", lambda *given: Verdict(True, "full", "emulator"))
