"""A cache that `cache build --problems` made goes on serving a strict process: pruned, upgraded or moved."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

from flashgen.cache import Cache, store
from flashgen.cache.bundles import MANIFEST
from flashgen.cache.problem_files import ListedProblem, helpers_entry
from flashgen.compiler import Binary
from flashgen.kernels import variants
from flashgen.kernels.helpers import helper_sources
from flashgen.problem import Problem
from flashgen.runtime.selection import look_up
from tests.cache.records import GPU, fill, snapshot

PLAIN = Problem(heads=1, seqlen_q=8, head_dim=16, softcap=5.0)
DOCUMENTS = np.arange(64) // 9
MASKED = Problem(heads=1, seqlen_q=8, head_dim=16, mask_mod=lambda b, h, i, j: DOCUMENTS[i] == DOCUMENTS[j])
ENTRIES = ListedProblem(PLAIN), ListedProblem(PLAIN, {"family": "simt"}), helpers_entry(MASKED.mask_mod)
EDIT = ListedProblem(PLAIN, source="mine.cu")


@pytest.fixture
def build(flashgen, monkeypatch):
    """Runs `cache build` on some entries. The tests are about which files stay, so a quick compiler stands in."""
    monkeypatch.setattr(store, "compile_source", lambda source, target: Binary("key", source, "", source.encode(), ""))

    def run(*entries, options=""):
        Path("calls.jsonl").write_text("\n".join(entry.to_line() for entry in entries))
        return flashgen(f"cache build --problems calls.jsonl {options}")

    return run


def assert_serves(path):
    strict = Cache(path, strict=True)
    for entry in ENTRIES:
        if entry.is_call:
            assert look_up(entry.problem, GPU, strict, entry.config).origin == ("pinned" if entry.config else "default")
        for name, source in helper_sources(entry.problem).items():
            assert strict.build(source, GPU.target, name).source == source


def test_pruning_keeps_their_kernels_until_it_is_told_to_forget_them(flashgen, caches, build):
    Path("mine.cu").write_text(variants(PLAIN, GPU)[0].source + "// edited\n")
    assert build(*ENTRIES, EDIT).status == 0
    Path("mine.cu").unlink()
    built = snapshot(caches[0].path)
    look_up(MASKED, GPU, caches[0])
    said = flashgen("cache prune --kernels").err
    assert "Removed 4 files" in said and "A strict process may need" in said and "--problems would remove 4" in said
    assert snapshot(caches[0].path) == built
    assert flashgen("cache prune --kernels --problems --device emu:h100 --json").json == []
    assert flashgen("cache prune --kernels --problems").status == 0
    assert [path.name.split("-")[0] for path in caches[0].path.glob("*/**/*.cubin")] == ["copy"]
    assert not list(caches[0].path.rglob("*.json"))


def test_a_plain_build_makes_them_again_as_after_an_upgrade(flashgen, caches, build):
    built = build(*ENTRIES, options="--json").json
    shutil.rmtree(caches[0].path / "kernels")
    assert "Not built: 2 of the problems' kernels" in flashgen("cache export b.zip").err
    assert flashgen("cache build --device emu:h100 --json").json == flashgen("cache build --causal --json").json == []
    assert sorted(map(str, flashgen("cache build --json").json)) == sorted(map(str, built))
    assert_serves(caches[0].path)


def test_a_bundle_carries_them_and_the_shipped_kernels_that_they_use(flashgen, caches, build):
    shipped = caches[1].path
    build(*ENTRIES, options=f"--cache {shipped}")
    fill(caches[1])
    build(*ENTRIES)
    counts = flashgen("cache export b.zip --json").json
    assert (counts["problems"], counts["kernels"]) == (3, 4)
    assert json.loads(zipfile.ZipFile("b.zip").read(MANIFEST))["format"] == 2
    shutil.rmtree(shipped)
    for outcome in "added", "present":
        result = flashgen("cache import b.zip --cache there --device emu:a100 --json")
        assert result.json["problems"] == {outcome: 3} and "warning" not in result.err
    assert flashgen("cache prune --kernels --cache there --json").json == []
    assert_serves("there")


def test_a_source_that_has_gone_is_an_error_once_the_rest_is_built(caches, build):
    status, _, err = build(EDIT, *ENTRIES)
    assert status == 2 and "cannot read mine.cu" in err and "remove that source's line from --problems" in err
    assert_serves(caches[0].path)


@pytest.mark.parametrize("old, new, words", [('"batch"', '"bat', "is damaged"), ('"simt"', '"gone"', "Skipped")])
def test_a_problem_that_cannot_be_used_is_named_and_stops_nothing(flashgen, caches, build, old, new, words):
    build(ENTRIES[1])
    (path,) = caches[0].path.glob("problems/*/*")
    path.write_text(path.read_text().replace(old, new))
    for command in "build", "prune --kernels":
        status, _, err = flashgen(f"cache {command}")
        assert status == 0 and words in err and path.name in err
