"""Fast paths and prepared calls on real tensors: whatever PyTorch has a part in must still reach PyTorch."""

import functools

import pytest
import torch

from flashgen import attention, prepare
from flashgen.errors import ArgumentError
from flashgen.integrations.torch import calls
from flashgen.runtime.arrays import traced
from flashgen.runtime.arrays.libraries import PyTorch
from tests.integrations.tensors import assert_equal, gradients_of, leaves
from tests.runtime.cases import SHAPE
from tests.runtime.recorded import record_launches
from tests.runtime.test_fast_paths import is_fast
from tests.standin import on_standin
from tests.standin.machine import THREAD


@pytest.mark.slow
def test_a_prepared_call_compiles():
    call = prepare(attention, *leaves(seed=1))
    compiled = torch.compile(lambda q, k, v: call(q, k, v), backend="aot_eager", fullgraph=True)
    assert_equal(gradients_of(compiled, leaves()), gradients_of(attention, leaves()))


def test_a_prepared_call_has_gradients():
    for first in leaves(seed=1), [leaf.detach() for leaf in leaves(seed=1)]:
        call = prepare(attention, *first)
        assert_equal(gradients_of(call, leaves()), gradients_of(attention, leaves()))
    with pytest.raises(ArgumentError, match="q has shape"):
        call(*leaves((2, 4, 2, 16)))
    with pytest.raises(ArgumentError, match="scale requires gradients"):
        prepare(attention, *first, scale=torch.ones((), requires_grad=True))


def pretend_to_be_on_a_gpu():
    PyTorch.gpu = lambda library, name, array: 0
    PyTorch.current_stream = lambda library, gpu: 0
    return record_launches()


@on_standin()
def test_a_fast_path_leaves_to_pytorch_what_is_not_plain_memory():
    launches, quick_guard = pretend_to_be_on_a_gpu(), traced.tensor_guard
    q, k, v = (torch.zeros(SHAPE) for _ in "qkv")
    assert quick_guard(torch, [q], [(2, None, 2, 16)], [q.stride()])(k[:, :3])
    freed = torch.zeros(1, *SHAPE)[0]
    freed.untyped_storage().resize_(0)
    others = k.clone().requires_grad_(), torch._neg_view(k), k.to_sparse(), k.to("meta"), k.half(), k[:1], freed

    for traced.tensor_guard in quick_guard, lambda *given: None:
        call = prepare(attention, q, k, v, device="cuda")
        fast_path = call.__closure__[call.__code__.co_freevars.index("fast_path")].cell_contents
        launches.clear()
        assert [fast_path((q, other, v), {}, None) for other in others] == [NotImplemented] * len(others)
        with torch.autocast("cpu"):
            assert call(q, k, v).dtype == torch.bfloat16
        with torch.autograd.forward_ad.dual_level(), pytest.raises(ArgumentError, match="has a tangent"):
            call(torch.autograd.forward_ad.make_dual(q, q), k, v)
        assert len(launches) == 1
        with torch.no_grad():
            assert is_fast(lambda: call(q, others[0], v))  # noqa: B023
        with torch.inference_mode():
            assert is_fast(lambda: call(q, q, v))  # noqa: B023
        assert call(q, others[0], v).grad_fn


@on_standin()
def test_a_call_prepared_from_an_earlier_trace_guards_its_own_tensors():
    pretend_to_be_on_a_gpu()

    def new(keys):
        return torch.zeros(2, keys, 2, 16)

    q, prepared = new(5), {}
    for keys in range(9, 14):
        prepared[keys] = prepare(attention, q, new(keys), new(keys).requires_grad_(keys == 13), device="cuda")
    for keys, call in prepared.items():
        assert is_fast(functools.partial(call, q, new(keys), new(keys)))
        assert call(q, new(keys), new(keys).requires_grad_()).grad_fn
        with pytest.raises(ArgumentError, match="k has shape"):
            call(q, new(keys + 1), new(keys + 1))


@pytest.mark.slow
@on_standin()
def test_a_size_may_vary_only_where_it_has_varied():
    pretend_to_be_on_a_gpu()
    q = torch.zeros(SHAPE)

    def attend(*shape):
        return attention(q, torch.zeros(shape), torch.zeros(shape), device="cuda")

    assert [is_fast(functools.partial(attend, 2, keys, 2, 16)) for keys in range(9, 15)] == [False] * 4 + [True] * 2
    for shape in (1, 9, 2, 16), (2, 9, 2, 15), (2, 9, 2, 16, 1):
        with pytest.raises(ArgumentError, match="k has"):
            attend(*shape)


@on_standin()
def test_training_has_fast_paths_that_follow_what_wants_gradients():
    launches, (q, k, v) = pretend_to_be_on_a_gpu(), leaves()
    sinks, mask = torch.zeros(2, dtype=torch.float16, requires_grad=True), torch.zeros(5, 5)

    def train(*wanting):
        """Returns which inputs get a gradient, and the kernels that run."""
        tensors = {"q": q, "k": k, "v": v, "sinks": sinks, "mask": mask}
        tensors = {name: tensor.detach().requires_grad_(name in wanting) for name, tensor in tensors.items()}
        launches.clear()
        attention(**tensors, window=(2, 0), device="cuda").backward(q)
        assert all(tensor.grad is None or tensor.grad.dtype == tensor.dtype for tensor in tensors.values())
        return [name for name, tensor in tensors.items() if tensor.grad is not None], [name for name, _ in launches]

    for wanting in ["q", "sinks"], ["k", "v"]:
        first, step = train(*wanting), functools.partial(train, *wanting)
        assert first[0] == wanting and all(step() == first for _ in range(70))
        assert is_fast(step) and is_fast(step, "attention_backward")
    assert train("k", "v", "mask")[0] == ["k", "v", "mask"]
    torch.use_deterministic_algorithms(True)
    assert not is_fast(step, "attention_backward")


@on_standin()
def test_autocast_has_fast_paths_only_where_it_casts_nothing():
    pretend_to_be_on_a_gpu()
    slow, seen = calls.call_with_pytorch, []
    calls.call_with_pytorch = lambda *given: seen.append(given) or slow(*given)

    def outcome(dtype, cast_to, wanted):
        q = torch.zeros(SHAPE, dtype=dtype, requires_grad=wanted)
        with torch.autocast("cpu", cast_to):
            for _ in range(70):
                seen.clear()
                out = attention(q, q, q, device="cuda")
                assert (out.dtype, out.requires_grad) == (cast_to, wanted)
        return "slow" if seen else "fast"

    assert outcome(torch.bfloat16, torch.bfloat16, False) == outcome(torch.bfloat16, torch.bfloat16, True) == "fast"
    assert outcome(torch.bfloat16, torch.float16, True) == outcome(torch.float32, torch.bfloat16, False) == "slow"


@on_standin()
def test_results_of_a_training_fast_path_are_ordinary_tensors_of_the_graph():
    pretend_to_be_on_a_gpu()
    q, k, v = leaves()
    for _ in range(30):
        attention(q, k, v, device="cuda", return_lse=True)
    calls.call_with_pytorch, depths = None, []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda saved: depths.append(len(THREAD.contexts)) or saved, torch.clone
    ):
        assert attention(q, k, v, device="cuda", return_lse=True)[1].grad_fn
    assert depths == [0] * 5  # the user's hooks run outside flashgen's context
    out, lse = attention(q, k, v, device="cuda", return_lse=True)
    assert torch.autograd.grad(lse.sum(), k, retain_graph=True)[0].shape == SHAPE
    out += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
