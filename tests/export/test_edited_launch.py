"""An edited source is launched from what it states, whatever today's families would do."""

import dataclasses
from pathlib import Path

import pytest

import flashgen as package
from flashgen.compiler import Binary
from flashgen.export import bundle
from flashgen.gpus import GPUS
from flashgen.kernels import families, variants
from flashgen.kernels.edited import EditedSource

PROBLEM = package.Problem(heads=2, kv_heads=1, seqlen_q=40, head_dim=16, causal=True)


def launcher(variant, problem):
    """The exported launcher spells out every grid, parameter, tensor map and scratch size, for all sizes."""
    binary = Binary("", "", "", b"", "")
    return bundle("attn", variant, problem, binary, binary)["attn.c"]


@pytest.mark.parametrize(
    ("fields", "pins"),
    [
        ({"head_dim": 96, "value_dim": 64, "causal": False}, {"family": "wgmma", "cluster": 2}),
        ({"varlen": True, "softcap": 3, "sinks": True}, {}),
        ({"dtype": "fp8", "kvcache": True, "page_size": 8}, {}),
        ({"backward": True, "head_dim": 72, "mask": "bias"}, {}),
    ],
    ids=str,
)
def test_an_unedited_source_is_launched_as_its_variant_is(fields, pins, tmp_path):
    problem, gpu = dataclasses.replace(PROBLEM, **fields), GPUS["h100"]
    for family in [pins["family"]] if pins else families(problem.spec, gpu):
        original = variants(problem, gpu, {"family": family, "block_m": 64, "block_n": 64, **pins})[0]
        Path(tmp_path, "k.cu").write_text(original.source)
        edited = EditedSource.read(tmp_path / "k.cu").variant(problem, gpu, original.config)
        assert launcher(edited, problem) == launcher(original, problem)
