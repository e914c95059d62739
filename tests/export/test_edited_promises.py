"""An edit must keep what its launch comment promises: the wait of a dependent launch, and counters left at zero."""

import re
from pathlib import Path

import pytest

from flashgen.gpus import GPUS
from flashgen.kernels import variants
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
