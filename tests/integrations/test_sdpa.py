"""`scaled_dot_product_attention` beside PyTorch's own."""

import itertools
import random
import types

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

from flashgen import integrations
from flashgen.errors import ArgumentError
from flashgen.integrations.sdpa import _output_order
from flashgen.integrations.sdpa import scaled_dot_product_attention as sdpa

pytorch_sdpa = torch.nn.functional.scaled_dot_product_attention


def randn(*shapes):
    return [torch.randn(shape) for shape in shapes]


def with_gradients(function, tensors, *args, **options):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    out = function(*leaves, *args, **options)
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out.dtype)
    return out, *torch.autograd.grad(out, leaves, weights)


def assert_agrees(tensors, *args, **options):
    """With autograd and without, since one query then takes another kernel."""
    with sdpa_kernel(SDPBackend.MATH):
        expected = with_gradients(pytorch_sdpa, tensors, *args, **options)
    torch.testing.assert_close(with_gradients(sdpa, tensors, *args, **options), expected, rtol=1e-4, atol=2e-5)
    torch.testing.assert_close(sdpa(*tensors, *args, **options), expected[0], rtol=1e-4, atol=2e-5)


def random_call(seed, dims):
    rng = random.Random(seed)
    torch.manual_seed(seed)

    def thinned(shape):
        """A shape that broadcasts to it."""
        return [rng.choice([size, size, 1]) for size in shape[rng.choice([0, 0, 1, 2]) :]]

    def tensor(*shape):
        values = torch.randn(shape)
        return values.transpose(0, -2).contiguous().transpose(0, -2) if rng.random() < 0.5 else values

    leading = [rng.choice([1, 2]) for _ in range(rng.randrange(4))]
    queries, keys, (dim, value_dim) = rng.choice([1, 5, 18]), rng.choice([1, 7, 35]), rng.choice(dims)
    options = {"scale": rng.choice([None, 0.5, -0.3]), "enable_gqa": bool(leading) and rng.random() < 0.4}
    if options["enable_gqa"]:
        axes = [[*leading[:-1], heads] for heads in (2, rng.choice([1, 2]), rng.choice([1, 2]))]
        leading = axes[0]
    else:
        axes = [thinned(leading) for _ in range(3)]
        leading = torch.broadcast_shapes(*axes[:2])
    tensors = tensor(*axes[0], queries, dim), tensor(*axes[1], keys, dim), tensor(*axes[2], keys, value_dim)
    mask = torch.randn(thinned([*leading, queries, keys]))
    hiding = [{}, {"is_causal": True}, {"attn_mask": mask > -0.5}, {"attn_mask": mask.where(mask > -1, -torch.inf)}]
    return tensors, options | rng.choice(hiding)


@pytest.mark.parametrize("seed", range(24))
def test_random_calls(seed):
    tensors, options = random_call(seed, [(16, 16)])
    assert_agrees(tensors, **options)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 300))
def test_more_random_calls(seed):
    tensors, options = random_call(seed, [(16, 16), (5, 24)])
    assert_agrees(tensors, **options)


def test_another_value_dim_and_head_counts_that_differ_in_key_and_value():
    assert_agrees(randn((1, 6, 3, 16), (1, 2, 4, 16), (1, 3, 4, 7)), enable_gqa=True)


def test_causal_is_top_left():
    q, k, v = torch.zeros(2, 16), torch.zeros(5, 16), torch.arange(5.0)[:, None].expand(5, 16)
    assert sdpa(q, k, v, is_causal=True)[:, 0].tolist() == [0, 0.5]
    assert sdpa(q[:1], k, v, is_causal=True)[:, 0].tolist() == [0]
    assert sdpa(q, k, v, causal_upper_left(2, 5))[:, 0].tolist() == [0, 0.5]
    assert sdpa(q, k, v, causal_lower_right(2, 5))[:, 0].tolist() == pytest.approx([1.5, 2])


def test_a_mask_and_is_causal_both_apply():
    tensors, mask = randn(*[(1, 2, 6, 16)] * 3), torch.rand(6, 6) < 0.7
    torch.testing.assert_close(sdpa(*tensors, mask, 0.0, True), pytorch_sdpa(*tensors, mask.tril()))


def test_a_hidden_row_gives_zeros_and_a_row_of_the_lowest_float_the_mean():
    tensors = randn((3, 16), (4, 16), (4, 16))
    keep = torch.tensor([[True], [False], [True]])
    assert_agrees(tensors, keep)
    assert not sdpa(*tensors, keep)[1].any()
    lowest = torch.where(keep, 0, torch.finfo(torch.float32).min)
    assert_agrees(tensors, lowest)
    torch.testing.assert_close(sdpa(*tensors, lowest)[1], tensors[2].mean(0))


@pytest.mark.parametrize("axis", range(6), ids=["batch", "heads", "queries", "keys", "dim", "value_dim"])
def test_empty_inputs(axis):
    batch, heads, queries, keys, dim, value_dim = (0 if i == axis else 16 if i > 3 else 2 for i in range(6))
    tensors = randn((batch, heads, queries, dim), (batch, heads, keys, dim), (batch, heads, keys, value_dim))
    expected = with_gradients(lambda q, k, v: (q @ k.mT).softmax(-1) @ v, tensors)
    torch.testing.assert_close(with_gradients(sdpa, tensors), expected)


ORDERS = [(*order, 3) for order in itertools.permutations(range(3))]


def steps(tensor):
    """The strides that a view depends on."""
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def assert_laid_out_as_pytorchs(function, q):
    """PyTorch's fused kernel for the CPU allocates as flash attention and cuDNN do."""
    expected = with_gradients(pytorch_sdpa, [q, q, q])
    trained = with_gradients(function, [q, q, q])
    torch.testing.assert_close(trained, expected, rtol=1e-4, atol=2e-5)
    inferred = function(q, q, q)
    torch.testing.assert_close(inferred, expected[0], rtol=1e-4, atol=2e-5)
    assert steps(trained[0]) == steps(inferred) == steps(expected[0])


@pytest.mark.parametrize("order", [*ORDERS, (0, 1, 3, 2), (1, 0, 2), (0, 3, 1, 2, 4)], ids=str)
def test_the_output_has_pytorchs_strides(order):
    assert_laid_out_as_pytorchs(sdpa, torch.empty_permuted((2, 2, 2, 3, 16)[-len(order) :], order).normal_())


@pytest.mark.parametrize(
    "query",
    [
        lambda: torch.randn(3, 2, 3, 2, 16)[:, :, 0].permute(1, 2, 0, 3),  # from a packed sequence-first projection
        lambda: torch.randn(3, 1, 2, 16).permute(1, 2, 0, 3),
        lambda: torch.randn(1, 2, 2, 16).permute(2, 1, 0, 3),
        lambda: torch.randn(1, 3, 2, 16).transpose(1, 2).expand(2, -1, -1, -1),
    ],
    ids=["packed", "one sequence", "one query", "learned"],
)
def test_the_strides_for_a_view(query):
    assert_laid_out_as_pytorchs(sdpa, query())


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_call_has_them_too(backend):
    torch.compiler.reset()
    compiled = torch.compile(sdpa, fullgraph=True, backend=backend, dynamic=backend == "aot_eager")
    assert_laid_out_as_pytorchs(compiled, torch.randn(3, 2, 2, 16).permute(1, 2, 0, 3))


@pytest.mark.parametrize(
    "dtype, masked, major, dim, kernel",
    [
        (torch.float16, False, 8, 16, "flash"),
        (torch.float16, True, 9, 16, "cudnn"),
        (torch.float16, True, 8, 16, "efficient"),
        (torch.float32, False, 9, 16, "efficient"),
        (torch.float16, False, 7, 16, "efficient"),
        (torch.float16, False, 9, 512, "efficient"),
    ],
)
def test_on_a_gpu_the_strides_are_those_of_pytorchs_choice_of_kernel(dtype, masked, major, dim, kernel, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(major=major))
    theirs = getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}_attention")
    for order in ORDERS:
        with FakeTensorMode():
            q = torch.empty_permuted((2, 4, 3, dim), order, dtype=dtype, device="cuda")
            expected = theirs(q, q, q, *() if kernel == "flash" else (None, False))[0]
        assert expected.permute(*_output_order(q, q, q, masked), 3).is_contiguous()


def test_a_mask_is_not_expanded(calls):
    sdpa(*randn(*[(2, 3, 2, 5, 16)] * 3), torch.ones(5, dtype=torch.bool))
    assert calls[0]["mask"].shape == (1, 1, 1, 5)


def test_autocast():
    tensors = randn(*[(1, 2, 9, 16)] * 3)
    exact = with_gradients(pytorch_sdpa, tensors, is_causal=True)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = tensors[0], tensors[1], tensors[2].bfloat16()
        ours, theirs = (with_gradients(function, mixed, is_causal=True) for function in (sdpa, pytorch_sdpa))
    for our, their, right in zip(ours, theirs, exact, strict=True):
        assert our.dtype == their.dtype
        assert (our - right).norm() <= 2 * (their - right).norm()


@pytest.mark.parametrize(
    "change, message",
    [
        ({"key": torch.ones(1, 2, 5, 16)}, "must broadcast; .* pass enable_gqa=True"),
        ({"key": torch.ones(1, 3, 5, 16), "enable_gqa": True}, "divide query's"),
        ({"key": torch.ones(5, 16), "enable_gqa": True}, "axis -3 counts the heads"),
        ({"key": torch.ones(1, 4, 5, 8)}, "query and key need one dim"),
        ({"value": torch.ones(16)}, "value has shape .* at least two axes"),
        ({"value": torch.ones(1, 4, 5, 16).half()}, "convert them to one dtype"),
        ({"value": [1.0]}, "value is a list"),
        ({"attn_mask": torch.ones(2, 1, 5, 5)}, "attn_mask has shape .* must broadcast"),
        ({"attn_mask": torch.ones(5, 5).int()}, "attn_mask has dtype torch.int32"),
        ({"attn_mask": causal_lower_right(4, 5)}, "causal bias for 4 queries"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ArgumentError, match=message):
        sdpa(**dict.fromkeys(("query", "key", "value"), torch.ones(1, 4, 5, 16)) | change)


def test_a_mask_in_the_place_of_the_causal_flag_is_named():
    x, mask = torch.zeros(1, 2, 2, 16), torch.ones(2, 2, dtype=torch.bool)
    with pytest.raises(ArgumentError, match=r"is_causal is an array of shape \(2, 2\): pass True or False"):
        integrations.scaled_dot_product_attention(x, x, x, is_causal=mask)
    with pytest.raises(ArgumentError, match=r"causal is an array of shape \(2, 2\)"):
        integrations.flash_attn_func(x, x, x, causal=mask)
