"""What `inspect --emit stats` says beside the counts."""

import pytest

from flashgen.gpus import GPUS
from tests.cache.records import winner

STATS = "inspect --emit stats --heads 4 --head-dim 16 --set block_m=32 --set block_n=16"


def test_decoding_has_a_rate_in_bytes_and_the_reason_why_wgmma_refuses(flashgen):
    command = f"{STATS} --dtype tf32 --kvcache --seqlen-k 8k --batch 1 --device emu:h100"
    figures, text = flashgen(f"{command} --json").json, flashgen(command).out
    estimate, cache_bytes = figures["estimate"], 2 * 4 * 8192 * 16 * 4
    assert estimate["gb_per_s"] == pytest.approx(cache_bytes / estimate["ms"] / 1e6, rel=0.01)
    assert f"{estimate['gb_per_s']:.0f} GB/s (estimated)" in text
    assert f"stall cycles     {figures['main_loop']['stall_cycles']} " in text
    assert figures["passed_over"]["wgmma"] == "it has fp16, bf16 and fp8"
    assert "not wgmma        it has fp16" in text


def test_a_pinned_family_is_the_reason_for_one_that_serves(flashgen):
    figures = flashgen(f"{STATS} --seqlen 4k --set family=simt --device emu:a100 --json").json
    assert list(figures["passed_over"]) == ["tcgen05", "wgmma", "mma"]
    assert "Hopper's alone" in figures["passed_over"]["wgmma"]
    assert figures["passed_over"]["mma"] == "family=simt is pinned"
    assert figures["estimate"]["gb_per_s"] is None


def test_a_stored_winner_is_a_reason(flashgen, caches):
    caches[0].store_winner(winner(gpu=GPUS["h100"]))
    figures = flashgen("inspect --emit stats --heads 3 --seqlen 200 --head-dim 16 --device emu:h100 --json").json
    assert figures["passed_over"]["wgmma"] == "a search stored this mma kernel as its winner (measured)"


def test_a_mask_names_the_workload_of_each_figure(flashgen):
    text = flashgen(f"{STATS} --seqlen 4k --mask bool --device emu:a100").out
    lines = {line[:17].strip(): line for line in text.splitlines()}
    assert "with a dense mask" in lines["main loop"] and "with key padding" in lines["time"]


@pytest.mark.parametrize(
    ("gpu", "options", "scores"), [("b300", "", 128), pytest.param("b200", "--backward", 64, marks=pytest.mark.slow)]
)
def test_a_tcgen05_kernel_is_counted_by_its_softmax_loop(flashgen, gpu, options, scores):
    command = f"inspect --emit stats --heads 32 --seqlen 4k --head-dim 64 --dtype bf16 {options} --device emu:{gpu}"
    figures = flashgen(f"{command} --json").json
    loop = figures["main_loop"]
    assert (figures["target"], figures["tensor_columns"]) == (GPUS[gpu].specific_target, 512)
    assert loop["per_score"] == round(loop["instructions"] / scores, 2) and 1 <= loop["mufu_per_score"] < 1.05
    assert "LDTM" in loop["mix"] and "UTCHMMA" not in loop["mix"]
    text = flashgen(command).out
    assert "tensor memory    512 columns" in text and "e+03" not in text
