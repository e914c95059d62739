"""Records: which one serves a problem, and what happens to those that cannot be read."""

import dataclasses
import json

import pytest

from flashgen.errors import FlashgenWarning
from tests.cache.records import GPU, PROBLEM, empty_caches, only, truncate, winner


def sized(**changes):
    return dataclasses.replace(PROBLEM, **changes)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    return empty_caches(tmp_path, monkeypatch)[0]


def test_a_record_comes_back_as_it_went_in(cache):
    cache.store_winner(winner())
    assert cache.winners_for(PROBLEM, GPU) == [winner()]
    assert json.loads(only(cache.path, "*.json").read_text())["format"] == 1


def test_order_is_the_nearest_measurement_then_the_estimate_and_the_users_before_the_shipped(tmp_path, monkeypatch):
    cache, shipped = empty_caches(tmp_path, monkeypatch)
    order = [
        (cache, winner()),
        (shipped, winner(time_ms=0.1)),
        (shipped, winner(sized(seqlen_k=400))),
        (cache, winner(sized(seqlen_q=100, seqlen_k=100))),
        (shipped, winner(sized(batch=2, seqlen_q=400, seqlen_k=400))),
        (cache, winner(origin="estimated")),
        (shipped, winner(origin="estimated", time_ms=0.1)),
    ]
    for place, record in reversed(order):
        place.store_winner(record)
    assert cache.winners_for(PROBLEM, GPU) == [record for _, record in order]


@pytest.mark.parametrize(
    "record",
    [
        winner(sized(seqlen_k=800)),
        winner(sized(seqlen_q=50)),
        winner(sized(batch=4)),
        winner(sized(seqlen_k=400), origin="estimated"),
        winner(sized(dtype="bf16")),
        winner(sized(head_dim=15)),
        winner(sized(causal=True)),
        winner(sized(kv_heads=1)),
        winner(gpu=dataclasses.replace(GPU, sms=98)),
        winner(gpu=dataclasses.replace(GPU, name="NVIDIA A100-PCIE-40GB")),
    ],
)
def test_a_record_of_another_size_class_or_gpu_does_not_serve(cache, record):
    cache.store_winner(record)
    assert cache.winners_for(record.problem, record.gpu) == [record]
    assert cache.winners_for(PROBLEM, GPU) == []


def stored(cache, **changes):
    record = dataclasses.replace(winner(), problem=sized(**changes))
    cache.store_winner(record)
    return record


def test_each_class_finds_its_own_record_and_opens_no_other(cache):
    switches = [{name: True} for name in ("alibi", "sinks", "varlen", "kvcache")]
    values = [{"value_dim": 8}, {"window": (7, 0)}, {"softcap": 50}, {"mask": "bool"}, {"mask": "bias"}]
    pages = [{"kvcache": True, "page_size": size} for size in (1, 16)]
    records = [stored(cache, **changes) for changes in ({}, {"dtype": "fp8"}, *switches, *values, *pages)]
    for record in records:
        assert cache.winners_for(record.problem, GPU) == [record]
        assert len(cache.winners(f"{GPU.model}/{record.problem.spec}_*")) == 1


def test_a_measurement_serves_half_and_twice_its_window(cache):
    record = stored(cache, window=(31, 0))
    served = [cache.winners_for(sized(window=(keys - 1, 0)), GPU) for keys in (8, 16, 64, 128)]
    assert served == [[], [record], [record], []]


def test_an_estimate_never_replaces_a_measurement(cache):
    cache.store_winner(winner())
    cache.store_winner(winner(origin="estimated", time_ms=0.1))
    assert cache.winners_for(PROBLEM, GPU)[0] == winner()


def test_a_record_of_a_newer_format_is_left_untouched(cache):
    cache.store_winner(winner())
    path = only(cache.path, "*.json")
    path.write_text('{"format": 3}')
    with pytest.warns(FlashgenWarning, match="newer flashgen"):
        assert cache.winners_for(PROBLEM, GPU) == []
    with pytest.warns(FlashgenWarning, match="not stored"):
        cache.store_winner(winner())
    assert path.read_text() == '{"format": 3}'


@pytest.mark.parametrize(
    "damage",
    [
        None,
        {"format": "1"},
        {"time_ms": 0},
        {"time_ms": "1"},
        {"config": []},
        {"default": {}},
        {"origin": "guessed"},
        {"problem": {"heads": -1}},
        {"gpu": None},
        {"check": 3},
    ],
)
def test_a_damaged_record_is_a_warning_and_can_be_replaced(cache, damage):
    cache.store_winner(winner())
    path = only(cache.path, "*.json")
    if damage:
        path.write_text(json.dumps(winner().to_json() | damage))
    else:
        truncate(path)
    with pytest.warns(FlashgenWarning, match="damaged.*flashgen tune"):
        assert cache.winners_for(PROBLEM, GPU) == []
    cache.store_winner(winner())
    assert cache.winners_for(PROBLEM, GPU) == [winner()]
