"""Which of the warmed-up kernels serves a bucket that has none of its own."""

from dataclasses import replace
from types import SimpleNamespace

from flashgen.cache import Cache
from flashgen.devices import open_device
from flashgen.kernels import variants
from flashgen.problem import Problem
from flashgen.runtime import selection
from flashgen.runtime.warming import PreloadedKernels


def test_a_decodes_tile_does_not_serve_a_prefill_because_it_alone_splits(monkeypatch, tmp_path):
    def unbuilt(problem, device, *_, **__):
        variant = variants(problem.rounded_up(), device.gpu, {"stages": 2, "lazy_rescale": True})[0]
        return selection.Choice(variant, SimpleNamespace(checksum=variant.summary), "default")

    monkeypatch.setattr(selection, "first_to_pass", unbuilt)
    prefill = Problem(batch=8, heads=32, kv_heads=8, seqlen_q=4096, head_dim=128, varlen=True, causal=True)
    pick = PreloadedKernels([prefill], open_device("emu:a100"), Cache(tmp_path), None).pick
    assert pick(replace(prefill, seqlen_q=2048)).variant.block_m >= 64
    decode = pick(replace(prefill, seqlen_q=1)).variant
    assert decode.block_m <= 32 and decode.balances
