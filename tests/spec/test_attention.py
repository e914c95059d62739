"""The declarations of a call's arguments, and a class's name."""

import itertools
import pickle

import pytest

from flashgen.errors import ArgumentError
from flashgen.problem import Problem
from flashgen.spec.attention import AttentionSpec
from flashgen.spec.dtypes import Dtypes

SIZES = {"heads": 4, "kv_heads": 2, "seqlen_q": 8}
CHOICES = {
    "dtype": ("fp16", "fp8"),
    "value_dim": (64, 32),
    "causal": (False, True),
    "window": (None, (3, 0)),
    "softcap": (0, 5),
    "alibi": (False, True),
    "sinks": (False, True),
    "mask": (None, "bool", "bias"),
    "varlen": (False, True),
    "kvcache": (False, True),
    "page_size": (None, 16),
    "backward": (False, True),
}


def test_every_class_is_read_back_from_its_name_and_from_its_fields():
    names = []
    for values in itertools.product(*CHOICES.values()):
        try:
            spec = Problem(head_dim=64, **SIZES, **dict(zip(CHOICES, values, strict=True))).spec
        except ArgumentError:
            continue
        names.append(str(spec))
        assert AttentionSpec.parse(str(spec)) == spec == Problem(**SIZES, **spec.problem_fields()).spec
    assert len(set(names)) == len(names) > 1000
    assert "fp16-d64v32-causal-g2-window-softcap-alibi-sinks-bias-backward" in names
    assert "fp8-d64-full-g2-sinks-varlen-page16" in names


@pytest.mark.parametrize("name", ["", "fp16", "fp64-d64-full", "fp16-d64-full-rotary", "fp16-d64-full-g1\n"])
def test_other_text_is_no_name(name):
    with pytest.raises(ValueError, match="names no class"):
        AttentionSpec.parse(name)


def test_the_layouts_and_the_precisions_are_independent():
    spec = AttentionSpec.parse("bf16-d64-full")
    args = spec._replace(q_layout="varlen", kv_layout="cache", dtypes=Dtypes("bf16", "fp8", "bf16", "fp32")).args
    assert [args[name].dtype for name in ("q", "k", "v", "out")] == ["bf16", "fp8", "fp8", "fp32"]
    assert (args["q"].dims[0], args["k"].dims[:2]) == ("total_q", ("batch", "capacity"))
    assert {"cu_seqlens_q", "seqused_k", "k_descale"} <= args.keys() and "cu_seqlens_k" not in args


def test_a_class_is_pickled_without_what_it_has_worked_out():
    spec = AttentionSpec.parse("fp16-d64-full-sinks")
    assert spec.sinks and not spec.alibi and "sinks" in spec.args
    copy = pickle.loads(pickle.dumps(spec))
    assert copy == spec and not vars(copy) and copy.features == spec.features
