"""Files that are huge, endless or deeply nested."""

import os
import subprocess
import zipfile
from pathlib import Path

import pytest

import flashgen as package
from flashgen.cache.bundles import MANIFEST
from flashgen.errors import ArgumentError, FlashgenWarning
from flashgen.kernels import variants
from flashgen.kernels.edited import EditedSource
from flashgen.reading import MAX_TEXT_BYTES
from tests.cache.records import GPU, PROBLEM, fill, only


def huge(path):
    with path.open("wb") as file:
        file.truncate(3 * 2**30)


def pipe(path):
    path.unlink()
    os.mkfifo(path)


DAMAGE = {
    "deep": lambda path: path.write_bytes(b"[" * 100_000),
    # This parses, and would overflow the stack of whatever then copies or prints it.
    "deep inside": lambda path: path.write_text(
        path.read_text().replace('"family"', f'"x": {"[" * 600}{"]" * 600}, "family"')
    ),
    "huge": huge,
    "a pipe": pipe,
}


@pytest.mark.parametrize("command", ["verify", "export --name attn -o out"])
@pytest.mark.parametrize(
    ("source", "cause"),
    [("huge.cu", "limit of 16 MiB"), ("/dev/zero", "limit of 16 MiB"), ("nul.cu", "nul.cu:3: there is a NUL")],
)
def test_a_source_that_is_no_text_of_a_kernel_is_refused(flashgen, command, source, cause):
    huge(Path("huge.cu"))
    lines = variants(PROBLEM, GPU)[0].source.split("\n")
    Path("nul.cu").write_text("\n".join([*lines[:2], "\0", *lines[2:]]))
    status, out, err = flashgen(f"{command} --source {source}")
    assert (status, out, err.count("\n")) == (2, "", 1) and cause in err
    with pytest.raises(ArgumentError, match=cause):
        package.load(PROBLEM, source=source)


def test_a_source_may_come_from_a_pipe_that_ends(tmp_path):
    source = variants(PROBLEM, GPU)[0].source
    (tmp_path / "k.cu").write_text(source)
    with subprocess.Popen(["cat", tmp_path / "k.cu"], stdout=subprocess.PIPE) as writer:
        assert EditedSource.read(f"/dev/fd/{writer.stdout.fileno()}").text == source
    with subprocess.Popen(["yes"], stdout=subprocess.PIPE) as writer, pytest.raises(ArgumentError, match="16 MiB"):
        EditedSource.read(f"/dev/fd/{writer.stdout.fileno()}")


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("pattern", ["*.json", "*.meta"])
def test_a_damaged_file_of_the_cache_is_a_miss(flashgen, caches, pattern, damage):
    fill(caches[0])
    DAMAGE[damage](only(caches[0].path, pattern))
    listed, exported = flashgen("list --json"), flashgen("cache export b.zip --json")
    part = "winners" if pattern == "*.json" else "kernels"
    assert len(listed.json) == (part != "winners") and exported.json[part] == 0
    assert "warning:" in exported.err or damage == "a pipe"
    assert flashgen("report --json").json and flashgen("cache prune --kernels").status == 0


@pytest.mark.filterwarnings("ignore::flashgen.FlashgenWarning")
@pytest.mark.parametrize("damage", [name for name in DAMAGE if name != "deep inside"])  # it has no inner object
def test_a_damaged_verdict_is_a_miss(flashgen, caches, damage):
    binary = fill(caches[0])
    DAMAGE[damage](only(caches[0].path, "*.hardware"))
    assert caches[0].check(binary, GPU, "hardware") is None and flashgen("cache prune --kernels").status == 0


@pytest.mark.parametrize(("line", "limit"), [(b"[" * 100_000, "64 levels"), (None, "16 MiB")], ids=["deep", "long"])
def test_a_trial_past_a_limit_costs_only_its_line(flashgen, caches, line, limit):
    fill(caches[0])
    log = caches[0].trial_log(PROBLEM, GPU, "hardware")
    trials, good = log.read(), log.path.read_bytes()
    log.path.write_bytes(good + (line or b"x" * (MAX_TEXT_BYTES + 1) + good.strip()) + b"\n" + good)
    with pytest.warns(FlashgenWarning, match=f"limit of {limit}"):
        assert log.read() == trials * 2
    (search,) = flashgen("report --json").json["searches"]
    assert search["notes"][0] == "Damaged lines of the log left out: 1."


def test_a_bundle_that_never_ends_or_is_nested_too_deeply_is_refused(flashgen):
    assert "a pipe or a device" in flashgen("cache import /dev/zero").err
    with zipfile.ZipFile("b.zip", "w") as archive:
        archive.writestr(MANIFEST, "[" * 100_000)
    status, _, err = flashgen("cache import b.zip")
    assert status == 1 and "limit of 64 levels" in err
