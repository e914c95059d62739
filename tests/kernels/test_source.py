"""The rendered source as something to read."""

import itertools
import re

import pytest

from flashgen.errors import ArgumentError
from flashgen.gpus import GPUS
from flashgen.kernels import variants
from flashgen.kernels.space import BACKWARD_FAMILIES, FAMILIES
from tests.kernels.features import FEATURES, QUICK_TARGETS, problem_with, serves, small_variant
from tests.kernels.targets import BLACKWELL, every_target, large

# What each feature puts in a source, its comments included.
TRACES = {
    "window": r"window|key_begin|unmasked_begin",
    "softcap": r"softcap|tanh",
    "alibi": r"(?i)alibi|slope",
    "sinks": r"sink",
    "bool|bias": r"p\.mask|mask_value|MaskStrides|summar",
    "bias": r"is_fp32|\+ bias",
    "varlen": r"cu_seqlens|total_q|q_start",
    "kvcache": r"splits|partial_|appended",
    "paged": r"p\.block_table|(?i:page)",
    "fp8": r"descale|e4m3|HEADROOM",
}


def sources(target):
    """A source for each value of each knob, in each precision."""
    for dtype in target.dtypes:
        feasible = variants(large(dtype, causal=True), GPUS[target.gpu], {"family": target.family})
        examples = {setting: variant for variant in feasible for setting in variant.config.items()}
        yield from (variant.source for variant in examples.values())


def long_lines(variant):
    return [line for line in variant.source.splitlines() if len(line) > 120]


def feature_sets():
    """Each feature alone, each with every score feature, and the widest and narrowest head dims."""
    scores = {"window": (40, 9), "softcap": 1.5, "alibi": True, "sinks": True, "causal": True}
    for fields in ({}, {"head_dim": 256}, {"head_dim": 576, "value_dim": 512}, {"head_dim": 16}, *FEATURES.values()):
        yield from (fields, {**fields, **scores})
    yield from ({"dtype": "fp8", **FEATURES[name], **scores} for name in ("bias", "paged_kvcache", "paged_varlen"))
    yield from ({"dtype": dtype, "mask": "bias", "causal": True} for dtype in ("bf16", "tf32"))


@pytest.mark.parametrize(("gpu", "backward"), list(itertools.product(("b200", "h100", "t4"), (False, True))))
def test_no_line_is_wider_than_120_columns(gpu, backward):
    """Each class is rendered with the first and with the last value of every knob, whether or not that is feasible."""
    table, rendered = BACKWARD_FAMILIES if backward else FAMILIES, 0
    for fields in feature_sets():
        try:
            spec = large(**fields, backward=backward).spec
        except ArgumentError:  # This class has no backward pass.
            continue
        for family, end in itertools.product(table.values(), (0, -1)):
            if family.unsupported_reason(spec, GPUS[gpu]) is None:
                knobs = {knob: values[end] for knob, values in family.space_for(spec).items()}
                assert long_lines(family(gpu=GPUS[gpu], spec=spec, **knobs)) == []
                rendered += 1
    assert rendered > 60


@every_target
def test_every_barrier_says_why_it_is_there(target):
    barriers = [line for source in sources(target) for line in re.findall(r".*__sync(?:threads|warp)\(.*", source)]
    assert barriers
    assert [line for line in barriers if not re.search(r"// \w+ \w+", line)] == []


@every_target
def test_a_source_needs_no_header(target):
    assert not any("#include" in source for source in sources(target))


@every_target
def test_a_kernel_without_a_mask_has_no_causal_code(target):
    def code(causal):
        return re.sub(r"//.*", "", target.variant(causal=causal).source)

    assert "p.diagonal" in code(causal=True)
    assert "p.diagonal" not in code(causal=False)


@pytest.mark.parametrize("target", [*QUICK_TARGETS, BLACKWELL], ids=str)
def test_a_feature_that_is_off_leaves_no_trace(target):
    for feature in FEATURES:
        if serves(target, problem := problem_with(feature)):
            source = small_variant(target, problem).source
            found = {name for name, trace in TRACES.items() if re.search(trace, source)}
            assert found == {name for name in TRACES if re.search(name, feature)}, feature
