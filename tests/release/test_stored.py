"""A release's cache and bundle open whole, and that release can read the records that are written today."""

import hashlib
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

import flashgen
from tests.release.fixtures import files, unpack
from tests.release.using import command, inspect_trial, trial_logs

# A record or a kernel that is taken for damaged only warns.
pytestmark = pytest.mark.filterwarnings("error::flashgen.FlashgenWarning")

CACHE = Path("cache")


@pytest.fixture
def said(release, empty_folder):
    """The release's files are in the working folder, and this is what it said of them."""
    unpack(release, "stored")
    return json.loads(Path("said.json").read_text())


@pytest.fixture(scope="module")
def todays_record(tmp_path_factory):
    cache = tmp_path_factory.mktemp("today")
    command(f"tune --heads 1 --seqlen 16 --head-dim 16 --dtype fp32 --trials 1 --device emu:t4 --cache {cache}")
    (path,) = cache.glob("winners/*/*.json")
    return json.loads(path.read_text())


def holds(now, then):
    """Whether all that was there still is. An object may have gained keys."""
    if isinstance(then, dict):
        return isinstance(now, dict) and all(key in now and holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return isinstance(now, list) and len(now) == len(then) and all(map(holds, now, then))
    return now == then


def assert_own_rows(rows, expected):
    own = [row for row in rows if row["place"] == "cache"]
    assert len(own) == len(expected) > 0
    for then in expected:
        assert any(holds(now, then) for now in own), then


def emulator_of(record):
    return {75: "emu:t4", 80: "emu:a100", 90: "emu:h100"}[record["gpu"]["capability"]]


def assert_looked_up(record, **options):
    kernel = flashgen.load(flashgen.Problem(**record["problem"]), device=emulator_of(record), **options)
    assert kernel.origin == record["origin"]
    assert all(kernel.config[knob] == record["config"][knob] for knob in ("family", "block_m", "block_n"))
    return kernel


def measured(said):
    (record,) = (record for record in said["listed"] if record["origin"] == "measured")
    return record


def test_every_record_is_listed(said):
    assert_own_rows(command("list"), said["listed"])


def test_every_record_and_trial_is_reported(said):
    report = command("report --head-dim 16")
    assert report["warnings"] == []
    assert_own_rows(report["searches"], said["reported"])
    assert "spills" in Path("report.html").read_text()


def test_nothing_is_taken_for_damaged_and_all_of_it_is_exported(release, said):
    assert command("cache prune") == []
    assert holds(command("cache export again.zip --device emu:t4"), said["exported"])
    assert all(Path(name).read_bytes() == data for name, data in files(release, "stored").items())


def test_the_bundle_imports_whole(said):
    tally = command("cache import bundle.zip --cache there")
    assert {part: sum(tally[part].values()) for part in said["exported"]} == said["exported"]
    assert_own_rows(command("list --cache there"), [measured(said)])
    searches = [search for search in said["reported"] if emulator_of(search["winner"]) == "emu:t4"]
    assert_own_rows(command("report --head-dim 16 --cache there")["searches"], searches)
    with zipfile.ZipFile("bundle.zip") as bundle:
        kept = [name for name in bundle.namelist() if name.startswith(("kernels/", "checks/"))]
        assert kept and all(Path("there", name).read_bytes() == bundle.read(name) for name in kept)


def test_a_look_up_takes_the_measurement_over_the_estimate(said):
    kernel = assert_looked_up(measured(said))
    q, kv = np.ones((1, 32, 2, 16), np.float16), np.ones((1, 32, 1, 16), np.float16)
    assert (kernel(q, kv, 3 * kv) == 3).all()


@pytest.mark.parametrize("narrowed", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_after_cache_build_a_strict_process_has_every_winner(said, narrowed, monkeypatch):
    built = command("cache build --head-dim 16" + " --device emu:t4" * narrowed)
    monkeypatch.setenv("FLASHGEN_STRICT", "1")
    monkeypatch.setenv("FLASHGEN_VERIFY", "0")
    for record in [measured(said)] if narrowed else said["listed"]:
        assert hashlib.sha256(assert_looked_up(record).cubin).hexdigest() in {one["cubin_sha256"] for one in built}


@pytest.mark.slow
def test_every_winner_passes_today_s_check(said):
    checks = command("verify --all")
    assert [check["passed"] for check in checks] == [True] * len(said["reported"])


def test_a_stored_failure_still_keeps_a_kernel_from_running(said, todays_record, monkeypatch):
    """A verdict is for one cubin and one version of the check. While both last, it needs no new check."""
    record = measured(said)
    if all(todays_record[part][key] == record[part][key] for part, key in (("check", "gate"), ("versions", "nvrtc"))):
        monkeypatch.setenv("FLASHGEN_VERIFY", "0")
    with pytest.raises(flashgen.FlashgenError, match=r"wrong\.cu failed"):
        flashgen.load(flashgen.Problem(**record["problem"]), source="wrong.cu", device="emu:t4")


@pytest.mark.parametrize("name", ["estimated", "other templates", pytest.param("measured", marks=pytest.mark.slow)])
def test_a_search_resumes_and_a_trial_lapses_with_its_source(said, name):
    search = said["searches"][name]
    old = trial_logs(CACHE)[search["log"]]
    (then,) = (one["winner"] for one in said["reported"] if holds(one["trials"], old))
    sources = [inspect_trial(search["problem"], trial)["cuda"] for trial in old]
    unchanged = [
        trial
        for trial, source, released in zip(old, sources, search["source_sha256"], strict=True)
        if hashlib.sha256(source.encode()).hexdigest() == released
    ]

    (now,) = command(f"tune {search['options']}")
    log = trial_logs(CACHE)[search["log"]]
    assert log[: len(old)] == old
    new = log[len(old) :]
    assert len(new) >= len(old) - len(unchanged)
    assert not {trial["key"] for trial in old} & {trial["key"] for trial in new}

    # A trial also lapses with the compiler, and with the estimator or else the check and the timer.
    same_judge = now["versions"]["nvrtc"] == then["versions"]["nvrtc"]
    if name == "measured":
        same_judge &= all(now[part][key] == then[part][key] for part, key in (("check", "gate"), ("timing", "version")))
    else:
        same_judge &= all(estimate(search, trial) == pytest.approx(trial["time_ms"], rel=1e-6) for trial in unchanged)
    if same_judge:
        assert len(new) == len(old) - len(unchanged)


def estimate(search, trial):
    return inspect_trial(search["problem"], trial, "stats")["estimate"]["ms"]


def test_the_release_can_read_a_record_of_today(release, said, todays_record):
    """It passes the problem's and the GPU's fields to their classes, and needs every key that it wrote itself."""
    then = {key: value for key, value in said["listed"][0].items() if key != "place"}
    assert todays_record["format"] <= then["format"]
    assert todays_record.keys() >= then.keys()
    assert todays_record["problem"].keys() <= then["problem"].keys()
    assert todays_record["gpu"].keys() == then["gpu"].keys()
    assert todays_record["check"].keys() >= {"on", "gate"} and todays_record["default"].keys() >= {"config", "time_ms"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["backward", "features"])
def test_a_record_with_features_is_written_as_the_release_wrote_it(said, name):
    command(f"tune {said['searches'][name]['options']} --cache today")
    (path,) = Path("today").glob("winners/*/*.json")
    now, then = (json.loads(file.read_text())["problem"] for file in (path, CACHE / path.relative_to("today")))
    assert now.items() <= then.items() and flashgen.Problem(**now) == flashgen.Problem(**then)
