"""The ops under `opcheck`, torch.compile and PyTorch's other tracers."""

import subprocess
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import flashgen
from flashgen.errors import ArgumentError
from flashgen.integrations.torch.ops import OPS
from tests.integrations.tensors import assert_equal, gradients_of, leaves, tensors_of
from tests.runtime.cases import PROBLEM, SHAPE, everything, ragged

BACKENDS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
LENGTHS = 5, 7, 11  # PyTorch ties together sizes that are equal in the first call, so no other size is 5

FIRST_CALL = """
import {}
import sys

@torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
def attend(q):
    return flashgen.attention(q, q, q)

assert "flashgen.runtime" not in sys.modules
q = torch.ones(2, 5, 2, 16, dtype=torch.half, requires_grad=True)
attend(q).sum().backward()
assert torch.allclose(q.grad, q, atol=4e-3)
with torch.compiler.set_stance("fail_on_recompile"):
    attend(torch.ones(2, 7, 2, 16, dtype=torch.half, requires_grad=True))
"""


@pytest.fixture(autouse=True)
def _no_compiled_code():
    torch.compiler.reset()


def compiled(function, backend="aot_eager"):
    """And a function that counts its graphs."""
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, fullgraph=True, dynamic=True), lambda: counter.frame_count


def cache_step(seed=0, length=3):
    q, k, v = (tensor.detach() for tensor in leaves((2, 1, 2, 16), seed))
    _, k_cache, v_cache = (tensor.detach() for tensor in leaves((2, length + 2, 2, 16)))
    return {"q": q, "k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v, "cache_seqlens": torch.tensor([length, 1])}


def op_arguments(name):
    if name in ("append_and_attend", "attention_with_kvcache"):
        return {key: value for key, value in cache_step().items() if key in OPS[name][1]}
    arrays, options = ragged() if name == "attention_varlen" else everything()
    lists = {key: torch.tensor(value) for key, value in options.items() if isinstance(value, list)}
    arguments = {**tensors_of(arrays), **options, **lists, "causal": "bottom_right"}
    if name == "attention_backward":
        arguments |= {key: arguments[key].detach() for key in arrays}
        out, lse = flashgen.attention(**arguments, return_lse=True)
        arguments |= {"dout": -out, "out": out, "lse": lse, "dlse": -lse}
    return arguments


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize(
    "checks",
    [
        pytest.param(("test_schema", "test_autograd_registration", "test_faketensor"), id="eager"),
        pytest.param(("test_aot_dispatch_static", "test_aot_dispatch_dynamic"), id="aot", marks=pytest.mark.slow),
    ],
)
def test_opcheck(name, checks):
    outcomes = torch.library.opcheck(getattr(torch.ops.flashgen, name), (), op_arguments(name), test_utils=checks)
    assert outcomes == dict.fromkeys(checks, "SUCCESS")


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_fake_results_are_laid_out_as_real_ones(layout):
    def forms(q, k, v):
        out, lse = flashgen.attention(q, k, v, layout=layout, return_lse=True)
        gradients = flashgen.attention_backward(out, q, k, v, out, lse, layout=layout)
        return [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in (out, lse, *gradients[:3])]

    tensors = [tensor.detach().transpose(1, 2) for tensor in leaves()]
    with FakeTensorMode() as mode:
        fake = forms(*map(mode.from_tensor, tensors))
    assert fake == forms(*tensors)


def test_fake_fp8_results_take_the_output_type_and_stay_on_their_gpu():
    with FakeTensorMode():
        q = torch.empty(SHAPE, dtype=torch.float8_e4m3fn, device="cuda:1")
        outs = [flashgen.attention(q, q, q, q_descale=0.5, out_dtype=dtype) for dtype in (None, torch.half)]
    assert [(out.dtype, out.device) for out in outs] == [(torch.bfloat16, q.device), (torch.half, q.device)]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("training", [False, True])
def test_lengths_share_one_graph(backend, training):
    def block(q, k, v):
        out, lse = flashgen.attention(2 * q, k, v, return_lse=True, deterministic=True)
        return out.float() + lse.transpose(1, 2)[..., None]

    attend, graphs = compiled(block, backend)
    for length in LENGTHS:
        shape = (2, length, 2, 16)
        if training:
            assert_equal(gradients_of(attend, leaves(shape)), gradients_of(block, leaves(shape)))
        else:
            with torch.inference_mode():
                assert_equal([attend(*leaves(shape))], [block(*leaves(shape))])
    assert graphs() == 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_so_do_ragged_batches_and_their_maxima(backend):
    def block(q, k, v, sinks, offsets, longest):
        options = {"max_seqlen_q": longest, "max_seqlen_k": offsets[-1], "causal": True, "sinks": sinks}
        return flashgen.attention_varlen(q, k, v, offsets, offsets, **options)

    attend, graphs = compiled(block, backend)
    for ends in ([0, 3, 9], [0, 4, 4, 12]):
        options = {"offsets": torch.tensor(ends), "longest": ends[-1] - ends[-2]}
        both = [[*leaves((ends[-1], 2, 16)), torch.ones(2, requires_grad=True)] for _ in range(2)]
        assert_equal(gradients_of(attend, both[0], **options), gradients_of(block, both[1], **options))
    assert graphs() == 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_option_is_traced(backend):
    arrays, options = everything()
    del options["alibi_slopes"]

    def block(q, k, v, mask, sinks):
        return flashgen.attention(q, k, v, mask=mask, sinks=sinks, alibi_slopes=[0.5, 0, 1, 2], scale=1, **options)

    ours, eager = (list(tensors_of(arrays).values()) for _ in range(2))
    assert_equal(gradients_of(compiled(block, backend)[0], ours), gradients_of(block, eager))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("lengths", ["tensor", "int"])
def test_a_compiled_step_appends_to_the_callers_cache(backend, lengths):
    def step(arguments, out):
        flashgen.attention_with_kvcache(**arguments, out=out)

    attend, graphs = compiled(step, backend)
    for seed, length in enumerate((3, 6, 7)):
        ours, eager = (cache_step(seed, length) | ({"cache_seqlens": length} if lengths == "int" else {}) for _ in "ab")
        outs = [torch.empty_like(ours["q"]) for _ in "ab"]
        attend(ours, outs[0])
        step(eager, outs[1])
        assert_equal([outs[0], ours["k_cache"], ours["v_cache"]], [outs[1], eager["k_cache"], eager["v_cache"]])
        assert torch.equal(ours["k_cache"][0, length], ours["k"][0, 0])
    assert graphs() == 1


def test_autocast_and_checkpointing_are_traced():
    def block(q, k, v):
        with torch.autocast("cpu", torch.half):
            return torch.utils.checkpoint.checkpoint(flashgen.attention, q, k, v, use_reentrant=False)

    singles = [tensor.detach().float().requires_grad_() for tensor in leaves()]
    expected = gradients_of(flashgen.attention, leaves())
    assert_equal(gradients_of(compiled(block)[0], singles), map(torch.Tensor.float, expected))


def test_a_compiled_call_gets_the_runtimes_own_errors():
    q, k, v = (tensor.detach() for tensor in leaves())
    with pytest.raises(ArgumentError, match="only the last axis may differ"):
        compiled(flashgen.attention)[0](q, k, v[:, :3])
    with pytest.raises(ArgumentError, match="scale requires gradients"):
        torch.compile(flashgen.attention, backend="eager")(q, k, v, scale=torch.ones((), requires_grad=True))


@pytest.mark.filterwarnings("error::UserWarning")
def test_what_no_op_serves_breaks_the_graph_and_runs_eagerly():
    def block(q, k, v):
        return kernel(q, k, v) + flashgen.attention(q, k, v, stream=0)

    kernel, tensors = flashgen.load(PROBLEM), [tensor.detach() for tensor in leaves()]
    assert_equal([torch.compile(block, backend="eager")(*tensors)], [block(*tensors)])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("tracer", ["make_fx", "jit", pytest.param("export", marks=pytest.mark.slow)])
def test_other_tracers_record_the_call(tracer):
    class Block(torch.nn.Module):
        def forward(self, q, k, v):
            return flashgen.attention(q, k, v)

    first, second = (tuple(tensor.detach() for tensor in leaves(seed=seed)) for seed in range(2))
    traced = {
        "make_fx": lambda: make_fx(Block())(*first),
        "jit": lambda: torch.jit.trace(Block(), first, check_trace=False),
        "export": lambda: torch.export.export(Block(), first).module(),
    }[tracer]()
    assert_equal([traced(*second)], [flashgen.attention(*second)])


@pytest.mark.parametrize("order", ["flashgen, torch", pytest.param("torch, flashgen", marks=pytest.mark.slow)])
def test_the_first_call_of_a_process_can_be_a_compiled_one(order):
    child = subprocess.run([sys.executable, "-c", FIRST_CALL.format(order)], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
