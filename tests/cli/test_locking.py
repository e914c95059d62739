"""Pruning never comes between a kernel and its record."""

import fcntl
import os
from pathlib import Path

import pytest

from flashgen.cache import Cache, binaries, files
from flashgen.cli import cache as commands
from tests.cache.records import fill, winner


@pytest.fixture
def lock_during(monkeypatch):
    """Notes, at each call of a function, whether another process would have to wait for the cache."""

    def watch(folder, *functions):
        held = []

        def is_held():
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
            finally:
                os.close(descriptor)
            return False

        for owner, name in functions:
            function = getattr(owner, name)
            monkeypatch.setattr(owner, name, lambda *given, call=function: held.append(is_held()) or call(*given))
        return held

    return watch


def test_pruning_holds_the_lock_from_the_records_to_the_last_removal(flashgen, caches, lock_during):
    fill(caches[0])
    fill(caches[0], block_n=16)
    held = lock_during(caches[0].path, (Cache, "winners"), (commands, "_remove"))
    assert len(flashgen("cache prune --kernels --json").json) == 5 and held == [True] * 6


def test_an_import_holds_it_for_every_write_even_in_a_new_folder(flashgen, caches, lock_during):
    fill(caches[0])
    flashgen("cache export b.zip")
    held = lock_during(Path("new"), (files, "publish"))
    assert flashgen("cache import b.zip --cache new").status == 0 and held == [True] * 6


def test_building_puts_back_what_was_pruned_meanwhile(flashgen, caches, monkeypatch):
    caches[0].store_winner(winner())
    locked = Cache.locked

    def after_a_pruning(cache):
        for path in cache.path.glob("kernels/*"):
            path.unlink()
        return locked(cache)

    monkeypatch.setattr(Cache, "locked", after_a_pruning)
    (built,) = flashgen("cache build --json").json
    assert built["cubin_sha256"] in {meta["sha256"]["cubin"] for _, meta in binaries.metas(caches[0].path)}
