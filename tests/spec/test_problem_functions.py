"""A Problem with functions, block lists, dropout or more gradients: its class, its JSON and what it refuses."""

import json
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from flashgen.cache import layout
from flashgen.errors import ArgumentError
from flashgen.problem import Problem
from flashgen.spec.attention import AttentionSpec, digests_in
from flashgen.spec.functions import MAX_INDEX

SIZES = {"heads": 2, "seqlen_q": 40, "head_dim": 16}


def scaled(factor=0.5, length=8):
    table = np.arange(length, dtype=np.float32)
    return lambda score, b, h, q_idx, kv_idx: score * factor + table[q_idx - kv_idx]


def documents(ids):
    return lambda b, h, q_idx, kv_idx: ids[q_idx] == ids[kv_idx]


def everything():
    switches = "alibi sinks dense_mask block_mask backward bias_grad alibi_grad captured_grad"
    functions = {"score_mod": scaled(), "mask_mod": documents(np.arange(40) // 9)}
    return Problem(**SIZES, **functions, **dict.fromkeys(switches.split(), True), mask="bias", dropout=0.25)


def test_functions_of_one_form_are_one_class_and_keep_their_own_values():
    first, second = (Problem(**SIZES, score_mod=scaled(*given)) for given in ((0.3, 8), (0.7, 9)))
    assert first == second and hash(first) == hash(second) and first.spec is second.spec
    assert Problem(**SIZES, dropout=0.1).spec is Problem(**SIZES, dropout=1).spec is not Problem(**SIZES).spec
    assert first.values_digest != second.values_digest and not Problem(**SIZES).values_digest
    assert Problem(**second.to_json()).examples == {"score_array0": (9,), "score_scalar0": 0.7}


def test_the_values_of_an_array_change_the_digest_that_timings_are_logged_under():
    digests = {Problem(**SIZES, mask_mod=documents(np.arange(40) // size)).values_digest for size in (9, 9, 10)}
    assert len(digests) == 2


def test_a_class_declares_each_array_with_its_gradient():
    spec = everything().spec
    wanted = "mask", "alibi_slopes", "score_array0"
    assert tuple(arg.name for arg in spec.added_gradients) == wanted
    assert spec.outputs == ("dq", "dk", "dv", "dmask", "dalibi_slopes", "dsinks", "dscore_array0")
    assert {"mask_array0", "kv_indices", "full_kv_num_blocks", "seed"} <= spec.args.keys()
    assert [arg.name for arg in spec.scalars if arg.type == "int"] == ["block_size_q", "block_size_kv"]


def test_a_name_has_the_digests_and_is_that_of_a_cache_file():
    problem = everything()
    name = str(problem.spec)
    assert digests_in(name) == {"score_mod": problem.score_mod.digest, "mask_mod": problem.mask_mod.digest}
    assert AttentionSpec.parse(name) == problem.spec._replace(score_mod=None, mask_mod=None)
    assert Problem(heads=2, seqlen_q=1, **problem.spec.problem_fields()).spec == problem.spec
    assert layout.part_of(f"winners/a100-sm80-108/{name}_{problem.bucket}.measured.json") == "winners"


def test_json_and_pickles_hold_the_graphs_and_no_user_code():
    problem = everything()
    for fields in problem.to_json(), problem.as_dict():
        read = Problem(**json.loads(json.dumps(fields, allow_nan=False)))
        assert read == problem and read.examples == problem.examples and not read.captured
    copy = pickle.loads(pickle.dumps(problem))  # a lambda cannot be pickled
    assert copy == problem and not copy.callables and copy.values_digest == problem.values_digest
    np.testing.assert_array_equal(copy.captured["mask_array0"], np.arange(40) // 9)


def test_replacing_a_field_keeps_the_values_of_the_functions_that_stay():
    problem = everything()
    forward = replace(problem, backward=False, bias_grad=False, alibi_grad=False, mask_mod=None)
    assert forward.score_mod == Problem(**SIZES, score_mod=scaled()).score_mod != problem.score_mod
    assert forward.captured.keys() == {"score_array0", "score_scalar0"}
    assert forward.callables == {"score_mod": problem.callables["score_mod"]}
    other = replace(forward, score_mod=Problem(**SIZES, score_mod=scaled(0.7)).score_mod)
    assert not other.captured and not other.callables


def test_the_graph_of_another_function_of_the_same_form_does_not_keep_the_earlier_function():
    first, second = (Problem(**SIZES, mask_mod=documents(np.arange(40) // size)) for size in (9, 10))
    assert not replace(first, mask_mod=second.mask_mod).callables  # a loaded kernel would call it
    assert replace(replace(first, batch=2), backward=True).callables == first.callables


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"dropout": 1.5}, "from 0 to 1"),
        ({"dropout": -0.1}, "from 0 to 1"),
        ({"dropout": float("nan")}, "dropout is nan"),
        ({"dropout": 0.1, "kvcache": True}, "leave dropout out"),
        ({"block_mask": True, "varlen": True}, "use mask_mod alone"),
        ({"dense_mask": True}, "give its kind"),
        ({"bias_grad": True, "mask": "bias"}, "needs backward"),
        ({"bias_grad": True, "mask": "bool", "backward": True}, "mask='bias'"),
        ({"alibi_grad": True, "backward": True}, "needs backward and alibi"),
        ({"captured_grad": True, "score_mod": scaled()}, "needs backward"),
        ({"captured_grad": True, "backward": True}, "reads an array"),
        ({"score_mod": "score * 2"}, "pass a function"),
        ({"score_mod": {"kind": "score"}}, "not valid"),
        ({"mask_mod": Problem(**SIZES, score_mod=scaled()).score_mod}, "pass it as score_mod"),
        ({"score_mod": scaled(), "seqlen_k": MAX_INDEX + 1}, "indices go to"),
    ],
)
def test_fields_that_do_not_fit_together_are_refused(fields, words):
    with pytest.raises(ArgumentError, match=words):
        Problem(**SIZES | fields)


def test_a_problem_without_functions_imports_nothing_for_them():
    script = """import sys, flashgen
flashgen.Problem(heads=2, seqlen_q=8, head_dim=16).spec
assert not {"flashgen.spec.capture", "flashgen.spec.functions", "flashgen.spec.tracer", "numpy"} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", script], check=True)
