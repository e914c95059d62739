"""The serving suite: its mixed batches, and the targets that it reports against."""

import contextlib
import json
from dataclasses import replace

import numpy as np
import pytest

from flashgen.bench import Cell, Entry, Report, Session, suite_for
from flashgen.bench.mixed import MixedInputs, Sequences, bounds, parts
from flashgen.bench.results import report_from_json
from flashgen.bench.samples import Samples
from flashgen.cache import Cache
from flashgen.checking.workload import DeviceArrays
from flashgen.cli.bench import print_report
from flashgen.compiler import compile_source
from flashgen.devices import open_device
from flashgen.gpus import GPUS
from flashgen.hardware_run import command, pages
from flashgen.hardware_run.problems import TINY_MIX, TINY_MIXED
from flashgen.kernels import variants
from flashgen.problem import Problem
from tests.standin import on_standin

H100 = GPUS["h100"]


def test_a_mixed_batch_is_checked_at_each_of_its_lengths():
    mix = Sequences(2, 1, 40), Sequences(1, 9, 21), Sequences(2, 2, 3)
    problem = Problem(heads=2, kv_heads=1, head_dim=16, causal=True, varlen=True, page_size=4, **bounds(mix))
    device, compact = open_device("emu:a100"), MixedInputs(problem, mix)
    assert (compact.arrays["q"].shape[0], compact.arrays["k"].shape[0]) == (2 + 9 + 4, 20 + 6 + 2)
    variant = variants(problem, device.gpu, {"family": "mma", "block_m": 32, "block_n": 32})[0]
    workload = DeviceArrays(device, compact)
    launcher, samples = workload.bind(variant, compile_source(variant.source, variant.target)), Samples(workload, mix)
    for shortened in None, 0, 2, 4:
        lengths = compact.small["seqused_k"] - (np.arange(5) == shortened)
        device.upload(workload.address("seqused_k"), lengths.astype(np.int32))
        workload.run_fresh(launcher)
        assert (samples.error_ratio({"out": workload.address("out")}) <= 1) == (shortened is None)


@pytest.mark.slow
@on_standin(gpu="h100", gpus=1, l2_bytes=1024, sms=4)
def test_a_session_times_a_mixed_batch(tmp_path):
    with contextlib.closing(Session(open_device("cuda:0"), Cache(tmp_path), [], {})) as session:
        cell = session.measure(TINY_MIXED, mix=TINY_MIX)
    entry = cell.entries["flashgen"]
    assert (entry.status, cell.mix) == ("ok", TINY_MIX), entry
    assert cell.tflops("flashgen") * entry.time_ms * 1e9 == pytest.approx(4 * 16 * (33 + 2 * 5))


def timed_suite():
    """In bf16, prefill runs at 600 TFLOP/s and decoding at 90% of bandwidth. Pages cost 4%, or 8% if of one key."""
    suite, cells = suite_for("serving", H100), []
    for problem, model in suite.problems.items():
        mix = suite.mixes.get(problem, ())
        ms = sum(part.flops for part in parts(problem, mix)) / 600e9 / (1.3 if problem.dtype == "fp8" else 1)
        ms *= {None: 1, 1: 1.08}.get(problem.page_size, 1.04)
        if problem.seqlen_q < 8 and not problem.shared_kv:
            ms = problem.traffic / H100.dram_gb_per_s / 0.9e6
        cells.append(Cell(problem, "default", {"family": "mma"}, {"flashgen": Entry("ok", time_ms=ms)}, model, mix))
    return Report("a GPU", H100.dram_gb_per_s, {}, {"method": "median"}, cells)


def test_the_suite_gives_a_figure_for_each_serving_target(capsys):
    report = timed_suite()
    assert [(t.figure.partition(":")[0], t.at_least, t.lowest, t.met, t.problems) for t in report.targets()] == [
        ("long decoding", 0.88, pytest.approx(0.9), 4, 4),
        ("compute-bound latent decoding", 550, pytest.approx(600 / 1.04), 1, 1),
        ("paged prefill", 1 / 1.05, pytest.approx(1 / 1.08), 2, 3),
        ("FP8", 1.25, pytest.approx(1.3), 2, 2),
    ]
    mixed = [cell for cell in report.cells if cell.mix]
    assert [cell.tflops("flashgen") for cell in mixed] == pytest.approx([600 / 1.04] * 3)
    assert all(report.over_bf16(cell) for cell in report.cells if cell.problem.spec.dtypes.kv == "fp8")
    assert report_from_json(json.loads(json.dumps(report.to_json()))) == report
    print_report(report)
    table = capsys.readouterr().out
    assert "1 of 2048x8192 + 4 of 1x32768 + 59 of 1x1024" in table and "over unpaged" in table


def test_a_run_ends_with_the_targets_and_the_page_keeps_them(tmp_path, capsys):
    report = timed_suite()
    (tmp_path / "serving.json").write_text(json.dumps(report.to_json()))
    command.show_targets(tmp_path)
    line = "serving paged prefill: speed over unpaged 0.952 0.95 0.926 2 of 3"
    assert line.split() in map(str.split, capsys.readouterr().out.splitlines())
    page = pages.page([pages.Speeds(H100, cells={cell.problem: cell for cell in report.cells})], set())
    assert "| paged prefill: speed over unpaged | 0.950 | 0.926 | 0.95 | 2 of 3 |" in page


def test_a_mixed_batch_needs_only_the_memory_of_its_own_lengths():
    small = suite_for("serving", replace(GPUS["rtx4090"], memory_bytes=2**33))
    assert len(small.mixes) == 3 and not small.left_out
