"""Inside `patched()`, PyTorch's SDPA runs on flashgen, and whatever flashgen does not serve runs as before."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as imported_earlier
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import CheckpointError, checkpoint

from flashgen.errors import FlashgenWarning
from flashgen.integrations import sdpa
from flashgen.integrations.sdpa import patched
from tests.integrations.test_sdpa import randn, with_gradients

pytestmark = pytest.mark.filterwarnings("error::flashgen.FlashgenWarning")

SHAPE = 2, 2, 5, 16


def attend(q, **options):
    return imported_earlier(q, q, q, **options)


def functions(calls):
    return [call["function"] for call in calls]


def assert_unchanged(program):
    """Returns what the program gives inside a block."""
    expected = program()
    with patched():
        actual = program()
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5)
    return actual


@pytest.mark.parametrize("mask", [None, torch.arange(5) > 0, causal_lower_right(5, 5)], ids=["none", "bool", "causal"])
def test_a_name_that_was_imported_earlier(mask, calls):
    tensors, mask = randn(SHAPE, SHAPE, SHAPE), mask[None] if type(mask) is torch.Tensor else mask
    assert_unchanged(lambda: with_gradients(imported_earlier, tensors, attn_mask=mask, scale=0.3))
    assert functions(calls) == ["attention", "attention_backward"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)])
def test_modes(mode, calls):
    q = torch.ones(SHAPE)
    with mode():
        out = assert_unchanged(lambda: attend(q))
    assert [call["q"].dtype for call in calls] == [out.dtype]


def test_multihead_attention_trains(calls):
    layer, hidden = torch.nn.MultiheadAttention(32, 2), torch.arange(5).expand(2, 5) > 2
    tensors = randn(*[(5, 2, 32)] * 3)
    assert_unchanged(lambda: with_gradients(lambda *x: layer(*x, hidden, need_weights=False)[0], tensors))
    assert functions(calls) == ["attention", "attention_backward"]


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_an_encoder_leaves_its_fused_inference_path(calls):
    encoder = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(32, 2, 32, batch_first=True), 2).eval()
    x, hidden = torch.randn(2, 5, 32), torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        assert_unchanged(lambda: encoder(x, src_key_padding_mask=hidden)[~hidden])
    assert functions(calls) == ["attention"] * 2 and torch.backends.mha.get_fastpath_enabled()


def test_blocks_nest_and_end_with_an_error(calls):
    q = torch.randn(SHAPE)
    with contextlib.suppress(KeyError), patched():
        with patched():
            attend(q)
        attend(q)
        raise KeyError
    attend(q)
    assert len(calls) == 2 and torch.backends.mha.get_fastpath_enabled() and not torch.compiler.config.cache_key_tag


def test_it_holds_in_every_thread_until_the_last_block_ends(calls):
    q, entered, may_leave = torch.randn(SHAPE), threading.Event(), threading.Event()

    def hold():
        with patched():
            entered.set()
            may_leave.wait(60)

    with ThreadPoolExecutor(2) as pool:
        with patched():
            holder = pool.submit(hold)
            entered.wait(60)
        attend(q)
        pool.submit(attend, q).result()
        may_leave.set()
        holder.result()
        attend(q)
    assert len(calls) == 2


def checkpointed(q, reentrant, **options):
    torch.manual_seed(1)
    return checkpoint(lambda q: attend(q.sin(), **options).square(), q, use_reentrant=reentrant).sum()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_on_flashgen(reentrant, calls):
    def gradient():
        q = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0)).requires_grad_()
        checkpointed(q, reentrant).backward()
        return q.grad

    assert_unchanged(gradient)
    assert functions(calls) == ["attention", "attention", "attention_backward"]


def test_a_checkpoint_whose_backward_pass_is_outside_fails_loudly():
    with patched():
        loss = checkpointed(torch.randn(SHAPE, requires_grad=True), False)
    with pytest.raises(CheckpointError):
        loss.backward()


@pytest.mark.parametrize("inside", ["forward", "backward", "forward backward"])
def test_a_reentrant_checkpoint_drops_the_same_weights_twice(inside):
    def gradient(inside):
        q.grad = None
        with patched() if "forward" in inside else contextlib.nullcontext():
            loss = checkpointed(q, True, dropout_p=0.5)
        with patched() if "backward" in inside else contextlib.nullcontext():
            loss.backward()
        return loss, q.grad

    q = torch.randn(SHAPE, requires_grad=True)
    with pytest.warns(FlashgenWarning, match="use_reentrant=False"):
        torch.testing.assert_close(gradient(inside), gradient(""))


@pytest.mark.slow
def test_dropout_under_another_checkpoint(calls):
    q = torch.randn(SHAPE, requires_grad=True)
    with patched():
        torch.manual_seed(1)
        expected = torch.autograd.grad(attend(q.sin(), dropout_p=0.5).square().sum(), q)
        torch.testing.assert_close(torch.autograd.grad(checkpointed(q, False, dropout_p=0.5), q), expected)
    assert [call["dropout"] for call in calls] == [0.5] * 5


@pytest.mark.parametrize(
    "reason, program",
    [
        ("float64", lambda q: attend(q.double())),
        ("head dim is over", lambda q: attend(q.repeat(1, 1, 1, 40))),
        ("torch.func", lambda q: torch.func.grad(lambda q: attend(q).sum())(q)),
        ("a TwoTensor", lambda q: attend(TwoTensor(q, q + 1)).b),
        ("nested", lambda q: attend(torch.nested.as_nested_tensor(list(q))).unbind()),
    ],
)
@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_what_is_not_served_goes_to_pytorch(reason, program, calls):
    q = torch.randn(SHAPE)
    with pytest.warns(FlashgenWarning, match=f"PyTorch's own attention runs, because .*{reason}"):
        assert_unchanged(lambda: program(q))
    assert not calls


@pytest.mark.parametrize("where", ["alone", "patched", "assigned", pytest.param("compiled", marks=pytest.mark.slow)])
def test_the_drop_in_hands_float64_to_pytorch(where, calls, monkeypatch):
    q, k = torch.randn(SHAPE, dtype=torch.float64), torch.randn(SHAPE, dtype=torch.float64)[:, :1]
    options, ours = {"is_causal": True, "scale": 0.3, "enable_gqa": True}, sdpa.scaled_dot_product_attention
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, k, **options)
    if where == "assigned":
        monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", ours)
    with contextlib.ExitStack() as stack:
        if where == "patched":
            stack.enter_context(patched())
        if where == "compiled":
            ours = torch.compile(ours, backend="aot_eager", fullgraph=True)
        else:
            stack.enter_context(pytest.warns(FlashgenWarning, match="PyTorch's own attention runs, because .*float64"))
        assert torch.equal(ours(q, k, k, **options), expected) and not calls
    with pytest.raises(ValueError, match=r"key has dtype torch\.float64"):
        sdpa.scaled_dot_product_attention(q.float(), k, k, **options)


def test_masks_mean_in_float64_what_they_do_in_other_dtypes(monkeypatch):
    """PyTorch's causal biases stop working once its function is replaced."""
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", sdpa.scaled_dot_product_attention)
    generator = torch.Generator().manual_seed(0)
    q, k = (torch.randn(1, 2, length, 16, dtype=torch.float64, generator=generator) for length in (12, 20))
    bias, rows, keys = torch.randn(12, 20, generator=generator), torch.arange(12)[:, None], torch.arange(20)
    for mask, is_causal, added, seen in [
        (causal_lower_right(12, 20), False, 0, keys <= rows + 8),
        (causal_upper_left(12, 20), False, 0, keys <= rows),
        (bias, False, bias, keys >= 0),
        (bias, True, bias, keys <= rows),
        (keys != 3, True, 0, (keys != 3) & (keys <= rows)),
    ]:
        expected = (q @ k.mT / 4 + added).where(seen, -torch.inf).softmax(-1) @ k
        for batch in slice(None), 0:  # PyTorch has one kernel for four axes, and another for three
            with pytest.warns(FlashgenWarning, match="float64"):
                found = sdpa.scaled_dot_product_attention(q[batch], k[batch], k[batch], mask, is_causal=is_causal)
            torch.testing.assert_close(found, expected[batch])


@pytest.mark.parametrize("device", ["", "cuda:1"])
def test_cpu_tensors_stay_on_the_cpu_in_a_gpu_program(device, calls, monkeypatch):
    monkeypatch.setenv("FLASHGEN_DEVICE", device)
    q = torch.randn(SHAPE)
    with pytest.warns(FlashgenWarning, match="not on a CUDA GPU"):
        assert_unchanged(lambda: attend(q))
    assert not calls


def test_meta_tensors_and_the_math_kernel_need_no_warning(calls):
    q = torch.randn(SHAPE, requires_grad=True)
    with patched():
        assert attend(q.to("meta")).shape == SHAPE
    with sdpa_kernel(SDPBackend.MATH):
        first = lambda: torch.autograd.grad(attend(q).square().sum(), q, create_graph=True)[0]  # noqa: E731
        assert_unchanged(lambda: torch.autograd.grad(first().square().sum(), q))
    assert not calls


def test_an_invalid_call_gets_pytorchs_error():
    with patched(), pytest.raises(RuntimeError, match="same dtype"):
        imported_earlier(torch.ones(SHAPE), torch.ones(SHAPE).half(), torch.ones(SHAPE))


@pytest.mark.slow
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_compiled_code_keeps_the_attention_that_it_was_compiled_with(mode, calls):
    torch.compiler.reset()
    q, compiled = torch.randn(SHAPE, requires_grad=True), torch.compile(attend, fullgraph=True, backend="aot_eager")
    with mode():
        expected = attend(q)
        with patched():
            inside = compiled(q)
        torch.testing.assert_close((inside, compiled(q)), (expected, expected))
    assert functions(calls) == ["attention"] * 2


@pytest.mark.slow
def test_inductors_cache_keeps_the_two_apart(calls, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    q, counts = torch.randn(SHAPE), []
    for block in (contextlib.nullcontext, patched, contextlib.nullcontext):
        torch.compiler.reset()
        with block():
            out = torch.compile(attend, fullgraph=True)(q)
        torch.testing.assert_close(out, attend(q))
        counts.append(len(calls))
    assert counts == [0, 1, 1]
