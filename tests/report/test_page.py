import dataclasses
import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest

from flashgen import resources
from flashgen.cache import binaries, store
from flashgen.compiler import Binary
from flashgen.gpus import GPUS
from flashgen.kernels import stored_variant, variants
from flashgen.report import page as rendering
from tests.cache.records import GPU, PROBLEM, config, only, truncate, winner
from tests.report.searches import MARKUP, store_markup, store_search, trial

SHIPPED = resources.TUNED / "winners"
OTHER = dataclasses.replace(PROBLEM, heads=16, kv_heads=16)
OPTIONS = "--heads 3 --seqlen 200 --head-dim 16"


class Page(HTMLParser):
    """Each element's text, under its tag, its classes and its id."""

    def __init__(self, name="report.html"):
        super().__init__()
        self.elements, self._open = [], []
        self.feed(Path(name).read_text(encoding="utf-8"))
        assert not self._open

    def handle_starttag(self, tag, attributes):
        given = dict(attributes)
        names = {tag, f"#{given.get('id')}", *(f".{name}" for name in given.get("class", "").split())}
        self.elements.append((names, given, []))
        if tag not in ("meta", "link", "br"):
            self._open.append(self.elements[-1])

    def handle_endtag(self, tag):
        assert tag in self._open.pop()[0]

    def handle_data(self, data):
        for _, _, pieces in self._open:
            pieces.append(data)

    def __getitem__(self, name):
        return ["".join(pieces) for names, _, pieces in self.elements if name in names]


@pytest.fixture
def cache(caches, monkeypatch):
    monkeypatch.setattr(store, "compile_source", lambda *given: pytest.fail("a report compiles nothing"))
    return caches[0]


@pytest.fixture
def report(flashgen):
    def run(options=""):
        result = flashgen(f"report {options}")
        assert result.status == 0, result.err
        return Page()

    return run


def test_shows_the_whole_search(cache, report):
    store_search(cache)
    page = report()
    assert page["dd"] == ["1 ms", "0.00768 TFLOP/s", "2.000\N{MULTIPLICATION SIGN} as fast", "6", "hardware"]
    assert [text.split(" (")[0] for text in page[".leader"]] == ["Trial 1, 2 ms", "Trial 4, 1.1 ms", "Trial 5, 1 ms"]
    assert (page[".won"], page[".shade5"], page[".shade6"]) == (["best"], ["+50%"], ["+100%"])
    assert re.search(r"block_n9\d%3216\s+block_m4\d%3264\s+stages1?\d.*%12", page[".knobs"][0])
    assert page[".reason"] == ["it spills 48 bytes a thread"] and page[".differs"] == ["block_n3216"]
    assert page["pre"] == [stored_variant(PROBLEM, GPU, trial(1).config).source]
    assert "constexpr" in page[".k"] and "float" in page[".t"] and page[".c"][0].startswith("//")
    assert not page[".note"] and "estimated" not in page["body"][0]


def test_every_estimate_is_marked(cache, report):
    store_search(cache, "estimated")
    store_search(cache, "estimated", OTHER)
    page = report()
    tips = [given["title"] for _, given, _ in page.elements if "title" in given]
    timed = [text for text in page["tr"] + page["circle"] + tips if " ms" in text]
    assert len(timed) == 20 and all("estimated" in text for text in timed + page["dt"][:3] + page["h3"][:3])
    assert "measured" not in page["main"][0]


def test_text_stays_text(cache, report, flashgen):
    store_markup(cache)
    page = report()
    assert not page["script"] and not page["img"] and len(page[".search"]) == 2
    assert {given["href"][0] for names, given, _ in page.elements if "a" in names} == {"#"}
    assert not any(name.startswith("on") or name == "src" for _, given, _ in page.elements for name in given)
    assert page[".reason"] == [MARKUP + "\\ud800"] * 2 and MARKUP.replace("/", "") in page["h2"]
    assert page["#warnings"][0].count(MARKUP.replace("/", "")) == 3
    assert flashgen("report --json").json["searches"][0]["gpu"] == MARKUP


def test_the_source_is_that_of_the_cubin_that_won_and_is_printed_once(cache, report):
    built = Binary("key", f"// {MARKUP}\nint a = b < c;\n{MARKUP}\n", "", b"cubin", "")
    binaries.store(cache.path, "any", built, GPU.target, None)
    for problem in (PROBLEM, OTHER):
        cache.store_winner(winner(problem, cubin_sha256=built.checksum))
    page = report()
    assert page["pre"] == [built.source] and "the same as" in page[".source"][1] and not page["script"]


def test_knobs_and_families_that_are_gone(cache, report):
    cache.store_winner(winner(config={**config(), "unroll": 4}))
    cache.store_winner(winner(OTHER, config={"family": "wmma"}))
    page = report()
    assert "no such config" in page[".source"][0] and "knobs have changed" in page[".source"][1]
    assert "unroll4none" in page[".differs"] and len(page["pre"]) == 1


def test_a_backward_record(cache, report):
    problem = dataclasses.replace(PROBLEM, backward=True)
    variant = variants(problem, GPU, {"family": "simt"})[0]
    cache.store_winner(dataclasses.replace(winner(config=variant.config), problem=problem))
    store_search(cache)
    page = report("--backward")
    assert page["h2"] == [str(problem)] and page["pre"] == [variant.source]


def test_damage_is_named_and_the_rest_is_shown(cache, report, flashgen):
    log = store_search(cache)
    with log.path.open("ab") as file:
        line = '{"config": {}, "key": "", "outcome": "ok", "reason": "", "time_ms": %s}\n'
        file.write(b"\xff\xfe\n[1]\n" + "".join(line % ms for ms in ("Infinity", "NaN", -1, 10**400)).encode() + b"{")
    cache.store_winner(winner(OTHER))
    truncate(only(cache.path, "*bh16*.json"))
    page = report()
    assert "is damaged" in page["#warnings"][0] and "is damaged" in flashgen("report").err
    assert "Damaged lines of the log left out: 7." in page[".note"] and len(page["circle"]) == 5


@pytest.mark.parametrize(
    "changes",
    [
        {"time_ms": 5e-324},
        {"time_ms": 1e308, "timing": float("nan"), "versions": [], "cubin_sha256": []},
        {"gpu": dataclasses.replace(GPU, l2_bytes=[])},
    ],
)
def test_absurd_figures(cache, flashgen, changes):
    cache.store_winner(dataclasses.replace(winner(), **changes))
    times = 5e-324, 1.7e308, 1.0, 1.0
    cache.trial_log(PROBLEM, GPU, "hardware").append(*(trial(ms, block_n=n) for n, ms in enumerate(times)))
    assert len(flashgen("report --json").json["searches"][0]["knobs"]) == 1
    assert len(Page()["circle"]) == 4


@pytest.mark.parametrize("clock", [0, "fast"])
def test_a_record_whose_gpu_has_no_clock_is_damaged(cache, flashgen, clock):
    cache.store_winner(winner())
    record = only(cache.path, "*.json")
    fields = json.loads(record.read_text())
    record.write_text(json.dumps(fields | {"gpu": fields["gpu"] | {"clock_ghz": clock}}))
    found = flashgen("report --json").json
    assert found["searches"] == [] and "is damaged" in found["warnings"][0]


def test_lapsed_trials_are_left_out_and_a_rejected_finalist_has_no_time(cache, flashgen):
    log = store_search(cache)
    log.append(trial(3.0, "new", "A"), trial(4.0, "new", "A", stages=3), trial("wrong", "new"))
    (search,) = flashgen("report --json").json["searches"]
    assert [(each["time_ms"], each["reason"]) for each in search["trials"]] == [(None, "wrong"), (4.0, "")]
    assert search["notes"][0].endswith("left out: 6.") and "now holds 2" in search["notes"][1]
    log.append(trial(5.0, "new", "B", stages=3))
    assert [each["time_ms"] for each in flashgen("report --json").json["searches"][0]["trials"]] == [5.0]


def test_a_search_that_stored_nothing_shows_why(cache, report):
    cache.trial_log(PROBLEM, GPU, "hardware").append(trial("it is wrong"))
    cache.trial_log(OTHER, GPUS["t4"], "emulator").append(trial(1.0))
    assert len(report()[".search"]) == 2
    for options in (OPTIONS, "--device emu:a100"):
        page = report(options)
        assert (len(page[".search"]), page[".reason"], page["figure"]) == (1, ["it is wrong"], [])


def test_options_narrow_it_and_no_match_leaves_the_last_page(cache, report, flashgen):
    store_search(cache)
    store_search(cache, problem=OTHER)
    assert report()["a"][:2] == [str(OTHER), str(PROBLEM)]
    assert report("--kv-heads 3")["h2"] == [str(PROBLEM)]
    result = flashgen("report --heads 5")
    assert (result.status, result.out) == (1, "") and "flashgen tune" in result.err and Page()["h2"] == [str(PROBLEM)]


def test_an_empty_cache_and_a_bad_file(cache, flashgen):
    result = flashgen("report -o empty.html")
    assert result.status == 0 and "flashgen tune" in result.err and Page("empty.html")["#empty"]
    assert not cache.path.exists()
    result = flashgen("report -o missing/report.html")
    assert result.status == 2 and "cannot write" in result.err


def test_the_shipped_winners_are_rows_until_few_are_asked_for(cache, caches, report):
    shutil.copytree(SHIPPED, caches[1].path / "winners")
    records = [json.loads(path.read_text()) for path in SHIPPED.glob("*/*.json")]
    page = report()
    assert len(page[".wide"]) == len(records) >= 243 and not page["pre"]
    assert Path("report.html").stat().st_size < 600 * len(records)
    page = report("--device emu:h100 --head-dim 192")
    assert len(page["pre"]) == len(page[".search"]) >= 1 and "no trials" in page[".note"][0]


def test_a_page_holds_only_so_many_sources(cache, report, monkeypatch):
    monkeypatch.setattr(rendering, "MAX_SOURCES", 1)
    cache.store_winner(winner())
    cache.store_winner(winner(OTHER, block_n=64))
    page = report()
    assert len(page["pre"]) == 1 and "give its problem's options" in page[".source"][1]


def test_times_from_two_gpus_are_said_to_be(flashgen, caches):
    log = caches[0].trial_log(PROBLEM, GPU, "hardware")
    log.append(trial(2.0, serial="a"), trial(1.0, serial="a", stages=2))
    assert flashgen("report --json").json["searches"][0]["notes"] == []
    log.append(trial(1.5, serial="b", block_m=64))
    (note,) = flashgen("report --json").json["searches"][0]["notes"]
    assert "from 2 GPUs" in note
