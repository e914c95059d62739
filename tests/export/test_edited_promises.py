"""An edit must keep what its launch comment promises, and a launch relies on nothing that the comment leaves out."""

import dataclasses
import re
from pathlib import Path

import pytest

from flashgen.gpus import GPUS
from flashgen.kernels import variants
from flashgen.kernels.traits import Traits
from flashgen.problem import Problem

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("pins", "promise", "old", "new", "words"),
    [
        ({"family": "mma", "splits": 2}, "chains_launches", r"griddepcontrol\.wait;", "", "no griddepcontrol.wait"),
        (
            {"family": "wgmma", "persistent": True},
            "resets_counters",
            r"atomicInc\(([^,]+),",
            r"atomicInc(\1, 9 +",
            "zero",
        ),
    ],
    ids=["wait", "reset"],
)
def test_an_edit_that_breaks_a_promise_fails_verify(flashgen, pins, promise, old, new, words):
    problem = Problem(heads=1, seqlen_q=64, seqlen_k=256, head_dim=16, causal=True)
    source = variants(problem, GPUS["h100"], {"block_m": 64, "block_n": 64, **pins})[0].source
    edited, count = re.subn(old, new, source)
    assert count and f"{promise}=1" in source
    Path("k.cu").write_text(edited)
    status, out, err = flashgen("verify --source k.cu")
    assert status == 1 and words in out + err


def test_a_source_that_cannot_fuse_its_lists_gets_every_launch(flashgen, monkeypatch):
    problem = Problem(heads=1, seqlen_q=64, head_dim=16, mask="bool", dense_mask=True)
    with monkeypatch.context() as patch:
        patch.setattr(Traits, "fuses_lists", False)
        source = dataclasses.replace(variants(problem, GPUS["a100"], {"block_m": 64, "block_n": 64})[0]).source
    assert "list_blocks" in source and "fuses_lists" not in source and "fused_lists" not in source
    Path("k.cu").write_text(source)
    assert flashgen("verify --source k.cu")[0] == 0
