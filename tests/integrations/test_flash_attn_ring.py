"""Ring attention over the drop-ins: through the gradient of the LSE, and through flash-attn 2's separate passes."""

import inspect

import pytest
import torch

from flashgen.errors import ArgumentError
from flashgen.integrations import flash_attn as fa
from flashgen.integrations.flash_attn_modules import passes
from flashgen.integrations.flash_attn_modules import version3 as fa3
from tests.integrations.flash_rule import assert_passes, plain
from tests.integrations.test_flash_attn import int32, qkv, ragged

WITH_LSE = {"causal": True, "return_attn_probs": True}
ROWS, CUT = 7, 3  # a ragged batch has two sequences, whose queries meet at CUT


def cuts(keys):
    """The second sequence has all the keys of a short block, so the first sees none."""
    return [CUT], [max(keys - ROWS + CUT, 0)]


def packed_rows(function):
    def call(q, k, v):
        offsets = [int32(0, *cut, len(x[0])) for cut, x in zip(cuts(k.shape[1]), (q, k), strict=True)]
        return [result[None] for result in function(q[0], k[0], v[0], *offsets, ROWS, len(k[0]))[:2]]

    return call


FORMS = {
    "dense": lambda *tensors: fa.flash_attn_func(*tensors, **WITH_LSE),
    "dense kvpacked": lambda q, *kv: fa.flash_attn_kvpacked_func(q, torch.stack(kv, 2), **WITH_LSE),
    "dense fa3": lambda *tensors: fa3.flash_attn_func(*tensors, **WITH_LSE),
    "varlen": packed_rows(lambda *given: fa.flash_attn_varlen_func(*given, **WITH_LSE)),
    "varlen kvpacked": packed_rows(
        lambda q, k, v, *rest: fa.flash_attn_varlen_kvpacked_func(q, torch.stack((k, v), 1), *rest, **WITH_LSE)
    ),
    "varlen fa3": packed_rows(lambda *given: fa3.flash_attn_varlen_func(*given, **WITH_LSE)),
}
QKV_FORMS = {
    "dense": lambda x: fa.flash_attn_qkvpacked_func(x, **WITH_LSE),
    "dense fa3": lambda x: fa3.flash_attn_qkvpacked_func(x, **WITH_LSE),
    "varlen": lambda x: [
        result[None] for result in fa.flash_attn_varlen_qkvpacked_func(x[0], int32(0, CUT, ROWS), ROWS, **WITH_LSE)
    ],
}


def merged(*parts):
    """A ring's merge, as programs write it. An infinite LSE marks a row that saw no key."""
    lses = torch.stack([part[1].masked_fill(part[1].isinf(), -1e30) for part in parts])
    weights = lses.softmax(0).mT[..., None]
    return sum(weight * part[0] for weight, part in zip(weights, parts, strict=True))


def at_once(form, q, *blocks):
    """One softmax over the keys of all the blocks, each under its own causal mask."""
    seen = []
    for keys in (k.shape[1] for k in blocks[::2]):
        row, key = torch.arange(ROWS)[:, None], torch.arange(keys)
        causal = key <= row + keys - ROWS
        if form.startswith("varlen"):
            _, (cut,) = cuts(keys)
            causal = torch.where(row < CUT, key <= row + cut - CUT, causal & (key >= cut))
        seen.append(causal)
    k, v = (torch.cat(blocks[first::2], 1).transpose(1, 2) for first in (0, 1))
    visible = torch.cat(seen, 1)
    weights = (q.transpose(1, 2) @ k.mT / 4).masked_fill(~visible, -1e30).softmax(-1) * visible
    return (weights @ v).transpose(1, 2)


def assert_trains_as(function, exact, tensors):
    dout = torch.randn(1, ROWS, 2, 16)

    def results(function, dtype):
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in tensors]
        out = function(*leaves)
        return [result.float() for result in (out, *torch.autograd.grad(out, leaves, dout.to(dtype)))]

    torch.testing.assert_close(results(function, torch.float32), results(exact, torch.float64))


def two_blocks(keys):
    """The second block is hidden from the first five queries, and a first block of under ROWS keys from some too."""
    return *qkv(ROWS, keys), *qkv(0, 2)[1:]


@pytest.mark.parametrize("keys", [ROWS, 5], ids=["some blocks hidden", "every block hidden"])
@pytest.mark.parametrize(
    ("form", "backend"),
    [(form, None) for form in FORMS]
    + [pytest.param(form, "aot_eager", marks=pytest.mark.slow) for form in FORMS]
    + [pytest.param("dense", "inductor", marks=pytest.mark.slow)],
)
def test_a_ring_merge_has_the_gradients_of_one_softmax(form, backend, keys):
    def ring(q, k, v, other_k, other_v):
        return merged(FORMS[form](q, k, v), FORMS[form](q, other_k, other_v))

    if backend:
        torch.compiler.reset()
        ring = torch.compile(ring, fullgraph=True, backend=backend)
    assert_trains_as(ring, lambda *tensors: at_once(form, *tensors), two_blocks(keys))


@pytest.mark.slow
@pytest.mark.parametrize("form", QKV_FORMS)
def test_the_lse_of_packed_inputs_has_its_gradient(form):
    def weighted(function):
        return lambda x: (result := function(x))[0] * result[1].mT[..., None]

    exact = ragged(plain, [CUT], [CUT]) if form == "varlen" else plain
    packed = torch.randn(1, ROWS, 3, 2, 16)
    assert_trains_as(weighted(QKV_FORMS[form]), weighted(lambda x: exact(*x.unbind(2), causal=True)), [packed])


def by_name(function, **given):
    """Calls it as ring-flash-attn does: every parameter by keyword, with None where it has no default."""
    parameters = inspect.signature(function).parameters.values()
    named = {one.name: None if one.default is one.empty else one.default for one in parameters}
    usual = {"dropout_p": 0, "softmax_scale": 0.25, "causal": True, "softcap": 0.0, "deterministic": False}
    given = usual | {"window_size_left": -1, "window_size_right": -1} | given
    return function(**named | {name: given[name] for name in given.keys() & named.keys()})


@pytest.mark.parametrize("form", ["dense", pytest.param("varlen", marks=pytest.mark.slow)])
def test_a_ring_of_separate_passes(form):
    def one_pass(name, k, **tensors):
        if form == "dense":
            return by_name(getattr(passes, f"_flash_attn_{name}"), k=k, **tensors)
        (cut_q,), (cut_k,) = cuts(k.shape[1])
        rows = {key: tensor[0] for key, tensor in (tensors | {"k": k}).items()}
        rows |= {"cu_seqlens_q": int32(0, cut_q, ROWS), "cu_seqlens_k": int32(0, cut_k, k.shape[1])}
        results = by_name(getattr(passes, f"_flash_attn_varlen_{name}"), max_seqlen_q=ROWS, max_seqlen_k=ROWS, **rows)
        return [result[None] for result in results]

    class Ring(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, *blocks):
            parts = [one_pass("forward", q=q, k=k, v=v) for k, v in (blocks[:2], blocks[2:])]
            assert len(parts[0]) == 4 and parts[1][1].isposinf().any()
            lse = torch.logaddexp(*(part[1].masked_fill(part[1].isinf(), -torch.inf) for part in parts))
            ctx.save_for_backward(
                q, *blocks, out := merged(*parts).to(q.dtype), lse.masked_fill(lse.isinf(), torch.inf)
            )
            return out

        @staticmethod
        def backward(ctx, dout):
            q, *blocks, out, lse = ctx.saved_tensors
            found = []
            for k, v in blocks[:2], blocks[2:]:
                found.append({name: torch.full_like(x, torch.nan) for name, x in {"dq": q, "dk": k, "dv": v}.items()})
                one_pass("backward", dout=dout, q=q, k=k, v=v, out=out, softmax_lse=lse, **found[-1])
            return sum(part["dq"] for part in found), *(part[name] for part in found for name in ("dk", "dv"))

    def joined(function):
        return lambda q, k, v: function(q, k[:, :5], v[:, :5], k[:, 5:], v[:, 5:])

    tensors = qkv(ROWS, 7, dtype=torch.bfloat16)
    assert_passes(joined(Ring.apply), tensors, joined(lambda *tensors: at_once(form, *tensors)))


@pytest.mark.slow
def test_the_backward_pass_repeats_the_dropout_of_rng_state():
    tensors = dict(
        zip("qkv", (tensor.requires_grad_() for tensor in qkv(ROWS, ROWS, dtype=torch.bfloat16)), strict=True)
    )
    out, lse, _, rng_state = by_name(passes._flash_attn_forward, dropout_p=0.5, **tensors)
    assert not torch.allclose(out, plain(**tensors, causal=True)[0], atol=0.1)
    found = {f"d{name}": torch.empty_like(tensor) for name, tensor in tensors.items()}
    saved = {"dout": torch.randn_like(out), "out": out, "softmax_lse": lse, "dropout_p": 0.5, **tensors, **found}
    by_name(passes._flash_attn_backward, rng_state=rng_state, **saved)
    torch.testing.assert_close((*found.values(),), torch.autograd.grad(out, [*tensors.values()], saved["dout"]))


def test_what_the_passes_refuse():
    q, k, v = qkv(ROWS, ROWS, dtype=torch.bfloat16)
    saved = {"q": q, "k": k, "v": v, "dout": q, "out": q, "softmax_lse": torch.zeros(1, 2, ROWS)}
    with pytest.raises(ArgumentError, match="q is float32"):
        by_name(passes._flash_attn_backward, **{name: tensor.float() for name, tensor in saved.items()})
    with pytest.raises(ArgumentError, match="rng_state is None"):
        by_name(passes._flash_attn_backward, dropout_p=0.5, **saved)
    with pytest.raises(ArgumentError, match=r"dk has shape \(1, 7, 2, 16\)"):
        by_name(passes._flash_attn_backward, dk=q.clone(), **saved)
    with pytest.raises(ArgumentError, match="leftpad_k is not served"):
        by_name(passes._flash_attn_varlen_forward, leftpad_k=int32(0))
