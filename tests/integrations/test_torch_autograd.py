"""The public calls under autograd, autocast and checkpointing, on CPU tensors and the emulator."""

import inspect
import pickle
import re
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import flashgen
from flashgen.errors import ArgumentError
from flashgen.integrations.torch import calls
from flashgen.runtime import dispatch, prepared
from tests.integrations.tensors import assert_equal, gradients_of, leaves, tensors_of
from tests.runtime import exact
from tests.runtime.cases import EMULATED, PROBLEM, SHAPE, everything, exact_dense, exact_ragged, inputs, ragged


@pytest.fixture
def backward_calls(monkeypatch):
    """The device and the Call of each backward pass, starting with no plans."""
    seen, describe = [], prepared._PlanBuilder._call

    def spy(builder):
        if builder._bound.problem.backward:
            seen.append((builder._device.name, describe(builder)))
        return describe(builder)

    monkeypatch.setattr(prepared._PlanBuilder, "_call", spy)
    monkeypatch.setattr(dispatch.DISPATCHERS["attention_backward"], "_entries", OrderedDict())
    return seen


def test_a_sum_has_the_gradients_of_float64():
    gradients = gradients_of(flashgen.attention, leaves())
    exact.assert_close([*gradients, None], exact_dense(np.ones(SHAPE), None, *inputs()))


@pytest.mark.parametrize("used", ["both", "lse"])
@pytest.mark.parametrize(
    ("case", "name", "reference"), [(everything, "attention", exact_dense), (ragged, "attention_varlen", exact_ragged)]
)
def test_every_option_and_the_lse_reach_the_backward_pass(case, name, reference, used):
    arrays, options = case()
    tensors = tensors_of(arrays)
    out, lse = getattr(flashgen, name)(**tensors, **options, return_lse=True)
    dout, dlse = exact.normal(*out.shape, seed=7) * (used == "both"), exact.normal(*lse.shape, dtype=np.float32)
    given = [(lse, torch.from_numpy(dlse)), (out, torch.from_numpy(dout))][: 1 + (used == "both")]
    torch.autograd.backward(*zip(*given, strict=True))
    assert tensors["sinks"].grad.dtype == torch.half
    exact.assert_close([tensors[name].grad for name in (*"qkv", "sinks")], reference(dout, dlse, **arrays, **options))


def test_only_what_requires_gradients_gets_them():
    arrays, options = ragged()
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    offsets = options["cu_seqlens_k"] = np.array(options["cu_seqlens_k"])
    sinks = tensors["sinks"] = tensors["sinks"].double().requires_grad_()
    loss = flashgen.attention_varlen(**tensors, **options).sum()
    expected = exact_ragged(np.ones((9, 2, 16)), np.zeros((2, 9)), **arrays, **options)[3]
    offsets[1:] = 0  # the backward pass has its own copy
    loss.backward()
    assert (sinks.grad.dtype, tensors["q"].grad) == (torch.double, None)
    exact.assert_close([sinks.grad], [expected])


def test_a_call_with_no_keys_stays_in_the_graph():
    q, k, v = leaves()
    gradients = gradients_of(lambda q, k, v: flashgen.attention(q, k[:, :0], v[:, :0]), [q, k, v])
    assert_equal(gradients, [torch.zeros_like(q)] * 3)


def tensor(*shape, dtype=torch.half):
    return torch.zeros(shape or SHAPE, dtype=dtype)


def learned(*shape, dtype=torch.half):
    return tensor(*shape, dtype=dtype).requires_grad_()


def dense(**arguments):
    return lambda: flashgen.attention(**{"q": learned(), "k": tensor(), "v": tensor(), **arguments})


REFUSALS = {
    "scale requires gradients": dense(q=tensor(), scale=torch.ones((), requires_grad=True)),
    "softcap requires gradients": dense(softcap=torch.ones((), requires_grad=True)),
    "q requires gradients, and autograd cannot follow out=": dense(out=tensor()),
    "out requires gradients": dense(q=tensor(), out=learned()),
    "stream= is not served": dense(stream=0),
    "workspace= is not served": dense(workspace=tensor(9, dtype=torch.uint8)),
    "FP8 has no backward pass": dense(**dict.fromkeys("qkv", learned(dtype=torch.float8_e4m3fn))),
    "v's head dim, over 512, has no backward pass": dense(v=tensor(2, 5, 2, 520)),
    "k is None": dense(k=None),
    "k is a ndarray": dense(k=inputs()[1]),
    "q is float16 and v is float32": dense(v=tensor(dtype=torch.float32)),
    "scale is '1'": dense(scale="1"),
    "window is (1, 2, 3)": dense(window=(1, 2, 3)),
    "a side of the window is -2": dense(window=(-2, None)),
    "deterministic is 'yes'": dense(deterministic="yes"),
    "sinks is no regular list": dense(sinks=[[1], [2, 3]]),
    "sinks requires gradients, and this call would record none": lambda: flashgen.attention(
        *inputs(), sinks=learned(2)
    ),
    "scale requires gradients, and this call would record none": lambda: flashgen.attention(
        *inputs(), scale=torch.ones((), requires_grad=True)
    ),
    "k requires gradients, and this call would record none": lambda: flashgen.load(PROBLEM)(
        tensor(), learned(), tensor()
    ),
    "k_cache has no backward pass": lambda: flashgen.attention_with_kvcache(learned(), tensor(), tensor()),
    "v requires gradients, and a call with k_cache": lambda: flashgen.attention_with_kvcache(
        tensor(), tensor(), tensor(), k=tensor(), v=learned(), cache_seqlens=0
    ),
    "block_table has no backward pass": lambda: flashgen.attention_varlen(
        learned(5, 2, 16), tensor(), tensor(), [0, 5], block_table=[[0]], seqused_k=[5]
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_the_forward_call_is_refused(message):
    with pytest.raises(ArgumentError, match=re.escape(message)):
        REFUSALS[message]()


def test_an_op_that_is_called_directly_refuses_too():
    with pytest.raises(ArgumentError, match="a call with k_cache has no backward pass"):
        torch.ops.flashgen.attention_with_kvcache(learned(), tensor(2, 0, 2, 16), tensor(2, 0, 2, 16))


def test_wrong_calls_are_pythons_own_errors():
    q, k, v = leaves()
    for arguments, options in [((q, k), {}), ((q, k, v, v), {}), ((q, k, v), {"q": q}), ((q, k, v), {"p": 0})]:
        with pytest.raises(TypeError, match=r"attention\(\)"):
            flashgen.attention(*arguments, **options)


def test_second_derivatives_transforms_and_tangents_are_refused():
    q, k, v = leaves()
    out, lse = flashgen.attention(q, k, v, return_lse=True)
    (through_autograd,) = torch.autograd.grad(out.sum(), q, create_graph=True)
    direct = flashgen.attention_backward(torch.ones_like(out), q, k, v, out, lse)
    assert torch.equal(direct.dq, through_autograd) and direct.dsinks is None
    for dq in (through_autograd, direct.dq):
        with pytest.raises(ArgumentError, match="no double backward"):
            dq.sum().backward()
    with pytest.raises(ArgumentError, match=r"torch\.func"):
        torch.func.grad(lambda q: flashgen.attention(q, k, v).sum())(tensor())
    with forward_ad.dual_level(), pytest.raises(ArgumentError, match="v has a tangent"):
        flashgen.attention(tensor(), tensor(), forward_ad.make_dual(tensor(), tensor()))


def test_determinism_is_asked_for_by_keyword_or_by_pytorchs_switch(backward_calls):
    gradients_of(flashgen.attention, leaves())
    gradients_of(flashgen.attention, leaves(), deterministic=True)
    loss = flashgen.attention(*leaves()).sum()
    torch._C._set_deterministic_algorithms(True)  # the public function imports all of Inductor
    try:
        loss.backward()
    finally:
        torch._C._set_deterministic_algorithms(False)
    assert [call.deterministic for _, call in backward_calls] == [False, True, True]


@pytest.mark.parametrize("named", [False, True])
def test_the_backward_pass_goes_where_the_forward_call_went(monkeypatch, backward_calls, named):
    monkeypatch.setenv("FLASHGEN_DEVICE", "cuda:7" if named else EMULATED)
    loss = flashgen.attention(*leaves(), device=EMULATED if named else None).sum()
    monkeypatch.setenv("FLASHGEN_DEVICE", "cuda:7")
    loss.backward()
    assert [device for device, _ in backward_calls] == [EMULATED]


def test_autocast_casts_with_and_without_gradients():
    halves = leaves()
    mixed = [
        half.detach().to(dtype).requires_grad_()
        for half, dtype in zip(halves, (torch.float, torch.float, torch.half), strict=True)
    ]
    with torch.autocast("cpu", torch.half):
        gradients = gradients_of(flashgen.attention, mixed, precision="tf32")
        with torch.no_grad():
            out = flashgen.attention(*mixed)
    assert_equal([out], [flashgen.attention(*halves)])
    assert_equal(gradients, map(torch.Tensor.to, gradients_of(flashgen.attention, halves), mixed))


def test_autocast_leaves_a_cache_a_float32_bias_and_a_call_with_out():
    q, cache, bias = tensor(dtype=torch.float32), tensor(), tensor(5, 5, dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        cases = [
            ({"mask": bias, "sinks": bias}, {"q": torch.bfloat16}),
            ({"mask": bias.half()}, {"q": torch.bfloat16, "mask": torch.bfloat16}),
            ({"k_cache": cache, "v_cache": cache, "k": q}, {"q": torch.half, "k": torch.half}),
            ({"k": cache, "block_table": [[0]]}, {"q": torch.half, "k": torch.half}),
            ({"out": q}, {}),
            ({"q": q.double()}, {}),
        ]
        for arguments, dtypes in cases:
            assert {name: cast.dtype for name, cast in calls._autocast({"q": q, **arguments}).items()} == dtypes


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_gradients(reentrant):
    def block(q, k, v):
        return flashgen.attention(2 * q, k, v)

    recomputed = gradients_of(lambda *tensors: checkpoint(block, *tensors, use_reentrant=reentrant), leaves())
    assert_equal(recomputed, gradients_of(block, leaves()))


def test_a_call_with_no_gradients_never_reaches_the_ops(monkeypatch):
    tensors = leaves()
    expected = flashgen.attention(*tensors)
    monkeypatch.delattr(calls, "call_with_pytorch")
    assert_equal([flashgen.attention(*(tensor.detach() for tensor in tensors))], [expected])
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_equal([flashgen.attention(*tensors, out=tensor())], [expected])


def test_the_public_functions_keep_their_signatures_and_pickle():
    assert "deterministic" in inspect.signature(flashgen.attention_varlen).parameters
    assert pickle.loads(pickle.dumps(flashgen.attention)) is flashgen.attention
    assert flashgen.integrations.torch.scaled_dot_product_attention.__module__ == "flashgen.integrations.sdpa"
    assert not hasattr(flashgen.integrations, "tensorflow")
