"""The sampled check, the ratios, and the plot."""

import json
from dataclasses import replace

import numpy as np
import pytest

from flashgen.bench import Cell, Entry, Report, samples, suite_for
from flashgen.bench.plot import _panels, draw
from flashgen.bench.results import cell_from_json, report_from_json
from flashgen.checking.compact import BenchmarkInputs
from flashgen.checking.workload import DeviceArrays
from flashgen.cli.bench import print_report
from flashgen.devices import open_device
from flashgen.gpus import GPUS
from flashgen.problem import Problem
from tests.bench.exact import exact_attention
from tests.devices.contract import upload

SUITE, DECODE, MODELS = (list(suite_for(name, GPUS["h100"]).problems) for name in ("standard", "decode", "models"))


def cell(problem, **times):
    entries = {name: Entry("ok", time_ms=ms) if ms else Entry("wrong", "it is") for name, ms in times.items()}
    return Cell(problem, "measured", {"family": "mma"}, entries)


@pytest.mark.parametrize("seqlen_q", [20, 50])
def test_samples_pass_the_right_output_and_no_other(seqlen_q):
    device = open_device("emu:a100")
    problem = Problem(batch=3, heads=4, kv_heads=2, seqlen_q=seqlen_q, seqlen_k=33, head_dim=16, causal=True)
    workload = DeviceArrays(device, BenchmarkInputs(problem))
    q, k, v = (np.empty(*workload.compact.arrays[name]) for name in "qkv")
    for address, x in zip(workload.calls[0], (q, k, v), strict=False):
        device.download(address, x)
    sampled = samples.Samples(workload)

    def ratio(out):
        return sampled.error_ratio({"out": upload(device, np.ascontiguousarray(out, np.half))})

    right = exact_attention(q, k, v, problem.diagonal)
    assert ratio(right) <= 1
    assert ratio(np.where(right == 0, np.nan, right)) <= 1  # rows that see no key
    assert ratio(right * np.nan) == np.inf
    assert ratio(exact_attention(q, k, v, 0)) > 10
    assert ratio(exact_attention(q, np.tile(k, (2, 1)), np.tile(v, (2, 1)), problem.diagonal)) > 10


def test_ratios_leave_out_what_has_no_time_and_keep_precisions_apart():
    cells = [
        cell(SUITE[0], flashgen=1.0, cudnn=8.0, fa3=9.0),
        cell(SUITE[1], flashgen=2.0, cudnn=None, fa3=1.0),
        cell(SUITE[2], flashgen=None, cudnn=1.0, fa3=1.0),
        cell(SUITE[-1], flashgen=1.0, cudnn=3.0, fa3=None),
    ]
    report = Report("a GPU", 1000, {}, {}, cells)
    assert report.summaries() == {"bf16": pytest.approx((2, 0.5, 2, 3)), "fp32": pytest.approx((3, 3, 1, 1))}
    assert cells[0].tflops("flashgen") == pytest.approx(4 * 16384 * 512 * 2048 / 1e9)
    assert [cell_from_json(fields) for fields in json.loads(json.dumps(report.to_json()))["cells"]] == cells


def test_each_target_stands_beside_its_measured_figure(capsys):
    long, short = DECODE[0], DECODE[7]
    plain, fp8, masked, windowed = MODELS[:4]
    cells = [
        cell(long, flashgen=long.traffic / 900e6, cudnn=None),
        cell(short, flashgen=1.0, cudnn=None),
        *(cell(problem, flashgen=ms, cudnn=3.0) for problem, ms in [(plain, 3.0), (fp8, 2.0), (masked, 4.0)]),
        cell(windowed, flashgen=1.0, cudnn=1.1),
        cell(MODELS[13], flashgen=1.0, cudnn=None),  # FP8, without its twin
    ]
    report = Report("a GPU", 1000, {}, {"method": "median"}, cells, {MODELS[-1]: "it is too large"})
    assert [target.geometric_mean for target in report.targets()] == pytest.approx([0.9, 1.1, 0.75, 1.5])
    assert [(target.met, target.problems) for target in report.targets()] == [(1, 1), (0, 1), (0, 1), (1, 1)]
    assert report.to_json()["cells"][3]["over_bf16"] == 1.5
    assert report_from_json(json.loads(json.dumps(report.to_json()))) == report
    print_report(report)
    table = capsys.readouterr().out
    expected = "900 90%", "over no mask", "over bf16", "The target for an H100 is 1.25", "because it is too large"
    assert all(text in table for text in expected)
    assert "GB/s" in draw(Report("a GPU", 1000, {}, {}, cells[:2]), "svg").decode()


def test_the_passes_have_ratios_and_targets_of_their_own():
    windowed = replace(MODELS[3], backward=True)
    cells = [cell(SUITE[0], flashgen=1.0, cudnn=2.0), cell(windowed, flashgen=1.0, cudnn=0.8)]
    report = Report("a GPU", 1000, {}, {}, cells)
    assert {name: summary.lowest for name, summary in report.summaries().items()} == {"bf16": 2, "bf16 backward": 0.8}
    (target,) = report.targets()
    assert target == ("backward: speed over the best peer's", 0.9, pytest.approx(0.8), 0.8, 0, 1)


def test_the_plot_names_each_candidate_and_each_gap():
    cells = [cell(problem, flashgen=1.0, cudnn=1.25, fa3=None) for problem in SUITE[-11:]]
    drawing = draw(Report("a GPU", 1000, {}, {}, cells), "svg").decode()
    assert all(text in drawing for text in ("a GPU", "cudnn", "wrong", "1.25", "length 16384", "head dim 160", "fp32"))


def test_a_panel_of_the_plot_has_one_unit():
    cells = [cell(replace(SUITE[0], seqlen_q=queries), flashgen=1.0) for queries in (1, 512)]
    assert [[one.unit for one in panel] for panel in _panels(cells)] == [["GB/s"], ["TFLOP/s"]]
