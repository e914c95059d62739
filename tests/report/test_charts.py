import pytest

from flashgen.report import charts
from flashgen.report.history import History
from tests.report.searches import trial


def test_a_knob_is_not_credited_with_its_companions_gain():
    """Four warps do nothing, but are mostly tried with the better tile."""
    settings = [(128, 4)] * 8 + [(128, 8)] * 2 + [(64, 8)] * 8 + [(64, 4)] * 2
    tile, warps = charts.effects([trial(1.0 if m == 128 else 1.3, block_m=m, warps=w) for m, w in settings])
    assert tile == ("block_m", pytest.approx(0.3, abs=0.01), "128", "64")
    assert warps.knob == "warps" and warps.cost < 0.005


def test_knobs_are_compared_within_the_fastest_family():
    hopper = [trial(1 + m / 640, family="wgmma", block_m=m) for m in (64, 64, 128, 128)]
    history = History("title", "gpu", "measured", [], trials=[trial(9.0, family="mma", block_m=64), *hopper])
    assert [(effect.knob, effect.best) for effect in charts.effects(history.leading_family)] == [("block_m", "64")]


def test_too_few_trials_rank_no_knobs():
    assert charts.effects([trial(ms, block_m=ms) for ms in (1, 2, 3)]) == []


def test_the_best_so_far_skips_rejections_and_the_scale_skips_outliers():
    chart = charts.progress([trial(ms) for ms in ("spills", 1.5, 90.0, "spills", 1.0)], 1.5)
    assert [point.y for point in chart.points] == [None, 50, 5, None, 95]
    assert [point.best_y for point in chart.points] == [None, 50, 50, 50, 95]
    assert (chart.times[0], chart.times[-1], chart.default_y, chart.clipped) == ((95, 1.0), (5, 2.0), 50, 1)


def test_a_tile_shows_its_best_trial_and_sizes_sort_as_numbers():
    trials = [trial(ms, block_m=m, block_n=n) for ms, m, n in [(3, 128, 96), (2, 128, 96), (1, 64, 112), ("", 64, 96)]]
    columns, rows = charts.heat_map(trials)
    assert (columns, list(rows), rows["112"][1]) == (["64", "128"], ["96", "112"], None)
    assert (rows["96"][1].tried, rows["96"][1].excess, rows["112"][0].excess) == (2, pytest.approx(1), 0)
    assert rows["96"][0].best.outcome == "flawed"
