"""`.ci/gpu-results`, on made-up archives and a made-up checkout."""

import dataclasses
import gzip
import json
import random
import shutil
import subprocess
import sys

import pytest
from markdown_it import MarkdownIt
from timing_tables import read_table

from flashgen.bench import Cell, Entry, Report, suite_for
from flashgen.bench.suites import standard_problem
from flashgen.cache import Cache
from flashgen.errors import ArgumentError
from flashgen.gpus import GPUS
from flashgen.hardware_run import archives, pages
from flashgen.hardware_run.command import archive
from flashgen.hardware_run.layout import ROOT
from flashgen.hardware_run.publish import merged_speeds, publish
from tests.cache.records import GPU, PROBLEM, config, snapshot, winner

SHORT, LONG, ODD = (standard_problem(GPU, *shape) for shape in ((128, True, 512), (64, False, 8192), (72, False)))


def checkout(folder):
    root = folder / "checkout"
    (root / "docs").mkdir(parents=True)
    shutil.copy(ROOT / "README.md", root)
    return root


def cell(problem, ratio, origin="measured", model=""):
    ours = Entry("ok", time_ms=1 / ratio) if ratio else Entry("wrong", "it is")
    entries = {"flashgen": ours, "cudnn": Entry("ok", time_ms=1.0), "torch-flash": Entry("ok", time_ms=2.0)}
    return Cell(problem, origin, {"family": "mma"}, entries, model)


def made_up(folder, cells=(), gpu=GPU, day=1, trials=0, rows=0, machines=({},), **files):
    """An archive as `.ci/gpu` leaves it."""
    work = folder / f"day {day}" / "flashgen-gpu"
    work.mkdir(parents=True)
    machine = {"time": f"2030-01-0{day}T00:00:00+00:00", "gpu": dataclasses.asdict(gpu), "tiny": False, "skipped": []}
    lines = [json.dumps(machine | {"multiply_adds_per_second": 1e13} | changes) for changes in machines]
    texts = {"summary.jsonl": '{"stage": "probe", "tiny": false}', "machines.jsonl": "\n".join(lines)}
    if cells:
        report = Report(f"{gpu.name}, {gpu.sms} SMs", gpu.dram_gb_per_s, {"cudnn": "cuDNN 9"}, {}, list(cells))
        texts["bench.json"] = json.dumps(report.to_json())
    if trials:
        Cache(work / "cache").store_winner(winner(trials=trials))
        Cache(work / "cache-without-wgmma").store_winner(winner(SHORT))
    if rows:
        about = {"gpu": gpu.name, "limits": machine["gpu"], "problem": dataclasses.asdict(PROBLEM)}
        texts["table-1.json"] = json.dumps(about | {"pinned": {"family": "mma"}})
        timed = [[*config(block_n).values(), "ok", 1.5, 1, ""] for block_n in (32, 64)[:rows]]
        header = [*config(), "outcome", "measured_ms", "estimated_ms", "reason"]
        texts["table-1.csv"] = "".join(",".join(map(str, row)) + "\n" for row in (header, *timed))
    for name, text in (texts | files).items():
        (work / name).write_text(text)
    return archive(work)


def test_several_archives_become_the_page_the_headline_the_records_and_the_tables(tmp_path):
    root = checkout(tmp_path)
    first = made_up(tmp_path, [cell(SHORT, 1.6), cell(LONG, 3.0, "default")], trials=30, rows=2)
    second = made_up(tmp_path, [cell(SHORT, 5.0, "default"), cell(LONG, 0.4, "default")], day=2, trials=9, rows=1)
    before = (root / "README.md").read_text().split("\n\n")
    written = publish([second, first], root)
    assert set(snapshot(root)) == {path.relative_to(root).as_posix() for path in written}

    after = (root / "README.md").read_text().split("\n\n")
    (headline,) = (new for old, new in zip(before, after, strict=True) if old != new)
    assert headline.startswith(
        "**On the NVIDIA A100-SXM4-80GB, flashgen's forward pass has 0.80 times cuDNN's speed.**"
    )
    assert (
        "over 2 of the standard suite's 44 shapes, and the lowest is 0.40" in headline and "(docs/speed.md)" in headline
    )
    page = (root / "docs/speed.md").read_text()
    for line in (
        "| the standard suite | 0.800 | 2 of 44 | 1.00 | missed on those timed |",
        "| causal lengths up to 1k | 1.600 | 1 of 6 | 1.15 | met on those timed |",
        "| odd head dims | - | 0 of 8 | 1.15 | - |",
        f"| {SHORT} | mma (measured) | 0.625 | {SHORT.flops / 0.625e9:.4g} TFLOP/s | 1 | 1.60 | 3.20 (torch-flash) |",
        "Measured on 2030-01-02, with cudnn: cuDNN 9.",
    ):
        assert line in page.splitlines()
    assert (root / f"docs/speed-{GPU.model}.png").read_bytes().startswith(b"\x89PNG") and f"{GPU.model}.png)" in page
    own = [record for path, record in Cache(root / "tuned").winners("*/*") if path.is_relative_to(root)]
    assert own == [winner(trials=30)]
    assert list(read_table(root / f"benchmarks/tables/{GPU.model}/table-1.csv").times_ms.values()) == [1.5, 1.5]

    once = snapshot(root)
    publish([first, second], root)
    assert snapshot(root) == once


def test_goals_are_met_only_by_every_cell_and_a_failure_is_not_left_out():
    problems = suite_for("standard", GPU).problems
    speeds = pages.Speeds(
        GPU, cells={problem: cell(problem, 1.2 if problem.head_dim == 64 else 1) for problem in problems}
    )
    assert [figure.verdict for figure in speeds.figures()] == ["met", "met", "missed", "met", "missed", "-"]
    assert speeds.figures()[0].value == pytest.approx(1.2 ** (12 / 44))
    speeds.cells[ODD] = cell(ODD, None)
    assert speeds.figures()[1].verdict == "missed: flashgen failed on 1"
    assert "no time for 1 of the 45 problems" in pages.headline([speeds])


def test_each_gpu_has_its_own_figures_and_its_words_stay_text(tmp_path):
    odd = dataclasses.replace(GPUS["h100"], name="<b>H|100</b> *x*\n# [y](z)")
    skipping = made_up(tmp_path, [cell(SHORT, 2.0, model="a | `b`")], odd, 2, machines=[{"skipped": ["wgmma"]}])
    speeds = merged_speeds([archives.read_archive(path) for path in (made_up(tmp_path, [cell(SHORT, 1.0)]), skipping)])
    assert [one.figures()[0].value for one in speeds] == [1, 2]
    for text in pages.headline(speeds), pages.page(speeds, set()):
        html = MarkdownIt("commonmark").enable("table").render(text)
        assert "&lt;b&gt;H|100&lt;/b&gt; *x* # [y](z)" in html and html.count("without the wgmma family") == 1
    assert f"<td>a | `b`: {SHORT}</td>" in html


def test_tables_alone_leave_the_docs_as_they_are(tmp_path):
    assert [path.suffix for path in publish([made_up(tmp_path, rows=1)], checkout(tmp_path))] == [".csv", ".json"]


def rewritten(path, change):
    path.write_bytes(change(path.read_bytes()))
    return path


def with_time(ms):
    report = Report(f"{GPU.name}, {GPU.sms} SMs", 1, {}, {}, [cell(SHORT, 0.5)])
    return {"bench.json": json.dumps(report.to_json()).replace('"time_ms": 2.0', f'"time_ms": {ms}')}


BAD = {
    "rehearsal with --tiny": lambda make: make(machines=[{"tiny": True}]),
    "rehearsal: its device did 2e\\+08": lambda make: make(machines=[{}, {"multiply_adds_per_second": 2e8}]),
    "rehearsal: its device did nan": lambda make: make(machines=[{"multiply_adds_per_second": float("nan")}]),
    "does not show that it ran on a GPU": lambda make: make(machines=[]),
    "no whole .tar.gz file .Compressed file ended": lambda make: rewritten(make(), lambda data: data[:-4]),
    "no whole .tar.gz file .CRC": lambda make: rewritten(make(), lambda data: data[:-8] + b"0000" + data[-4:]),
    "no whole .tar.gz file .Not a gzipped": lambda make: rewritten(make(), gzip.decompress),
    "no whole .tar.gz file .empty": lambda make: rewritten(make(), lambda data: b""),
    "is not from .ci/gpu": lambda make: shutil.make_archive(make().with_name("other"), "gztar", ROOT / ".ci"),
    "cannot be read .No such file": lambda make: make().with_name("missing"),
    "cannot be read .Is a directory": lambda make: make().parent,
    "damaged.*JSONDecodeError": lambda make: make(**{"bench.json": "{"}),
    "damaged.*nested deeper": lambda make: make(**{"headline.json": "[" * 10**5}),
    "damaged.*a time is wrong": lambda make: make(**with_time(-1)),
    "damaged.*TypeError": lambda make: make(**with_time('"fast"')),
    "damaged.*lacks a column": lambda make: make(rows=1, **{"table-1.csv": "a,b\n1,2\n"}),
    "damaged.*no measured record of this run's GPU": lambda make: make(gpu=GPUS["t4"], trials=1),
}


@pytest.mark.parametrize("refusal", BAD)
def test_a_bad_archive_is_refused_and_nothing_is_written(refusal, tmp_path):
    root, good = checkout(tmp_path), made_up(tmp_path, rows=1)
    bad, before = BAD[refusal](lambda **options: made_up(tmp_path, day=2, **options)), snapshot(root)
    with pytest.raises(ArgumentError, match=f"nothing was written, because .*{refusal}"):
        publish([good, bad], root)
    assert snapshot(root) == before


def test_any_field_may_be_garbled(tmp_path, monkeypatch):
    members = archives._members(made_up(tmp_path, [cell(SHORT, 1.0), cell(ODD, None)], trials=3, rows=1))
    chance, refused = random.Random(0), 0
    for _ in range(400):
        name = chance.choice(sorted(name for name in members if ".json" in name))
        node = whole = json.loads(members[name])
        while True:
            key = chance.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not (isinstance(node[key], dict | list) and node[key]) or chance.random() < 0.2:
                break
            node = node[key]
        node[key] = chance.choice([None, -1, "x", [], {}, [[]], 1e999])
        garbled = members | {name: json.dumps(whole).encode()}
        monkeypatch.setattr(archives, "_members", lambda path, garbled=garbled: garbled)
        try:
            speeds = merged_speeds([archives.read_archive(tmp_path)])
        except ArgumentError:
            refused += 1
        else:
            assert pages.page(speeds, set()) and pages.headline(speeds)
    assert 40 < refused < 360


def test_an_archive_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_BYTES", 2**20)
    with pytest.raises(ArgumentError, match="more than the limit of 1 MiB"):
        archives.read_archive(made_up(tmp_path, **{"smoke.log": " " * 2**21}))


def test_a_file_that_cannot_be_written_leaves_the_others_alone(tmp_path):
    root = checkout(tmp_path)
    (root / "benchmarks").touch()
    before = snapshot(root)
    with pytest.raises(OSError):
        publish([made_up(tmp_path, trials=1, rows=1)], root)
    assert snapshot(root) == before


def test_the_command_refuses_in_one_line(tmp_path):
    done = subprocess.run([sys.executable, ROOT / ".ci/gpu-results", made_up(tmp_path)], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert done.stderr.startswith("error: nothing was written, because no archive holds a time")


def test_a_peer_that_reads_other_memory_is_marked_with_one_star():
    marked = cell(LONG, 1.0)
    marked.entries["cudnn"] = Entry("ok", "it reads a contiguous copy of the pages", time_ms=1.0)
    assert r"| 1 \* |" in pages.page([pages.Speeds(GPU, cells={LONG: marked})], set())
