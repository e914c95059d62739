"""Functions, block masks, dropout and the new gradients through the public calls, on NumPy arrays."""

import dataclasses
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import flashgen
from flashgen import Problem, attention, attention_backward
from flashgen.cache import Cache
from flashgen.errors import ArgumentError
from flashgen.spec.dropout import keep_mask
from tests.runtime import exact
from tests.runtime.cases import EMULATED, assert_same
from tests.standin import on_standin
from tests.standin.arrays import capturing, install_doubles, new_stream, upload

pytestmark = pytest.mark.usefixtures("unverified")
BATCH, HEADS, QUERIES, KEYS, DIM = 2, 2, 5, 9, 8
GRID = B, H, Q_IDX, KV_IDX = np.ix_(*map(np.arange, (BATCH, HEADS, QUERIES, KEYS)))
PROBLEM = Problem(batch=BATCH, heads=HEADS, seqlen_q=QUERIES, seqlen_k=KEYS, head_dim=DIM, dtype="fp32")


@pytest.fixture(autouse=True)
def _on_the_emulator(monkeypatch):
    monkeypatch.setenv("FLASHGEN_DEVICE", EMULATED)


def normal(*shape, seed=0):
    return exact.normal(*shape, dtype=np.float32, seed=seed)


QKV = [normal(BATCH, rows, HEADS, DIM, seed=seed) for seed, rows in enumerate((QUERIES, KEYS, KEYS))]
DOUT = normal(BATCH, QUERIES, HEADS, DIM, seed=3)


def weights(bias=0.0, keep=True):
    scores = np.einsum("bqhd,bkhd->bhqk", *QKV[:2], dtype=float) / DIM**0.5
    terms = np.where(keep, np.exp(scores + bias), 0)
    return terms / np.maximum(terms.sum(-1, keepdims=True), 1e-300)


def assert_attends(out, expected):
    np.testing.assert_allclose(out, np.einsum("bhqk,bkhd->bqhd", expected, QKV[2]), atol=1e-5)


def score_gradients(p):
    dp = np.einsum("bqhd,bkhd->bhqk", DOUT, QKV[2], dtype=float)
    return p * (dp - (p * dp).sum(-1, keepdims=True))


def relative(table, factor):
    return lambda score, b, h, q_idx, kv_idx: score + factor * table[h, q_idx - kv_idx]


def relative_bias(table, factor):
    return relative(table.astype(float), factor)(0, *GRID)


def lists(counts, indices, **changes):
    fields = {"kv_num_blocks": np.array([[counts]]), "kv_indices": np.array([[indices]]), "mask_mod": None}
    fields |= {"full_kv_num_blocks": None, "full_kv_indices": None}
    return SimpleNamespace(**fields | {"BLOCK_SIZE": (3, 4), "seq_lengths": (QUERIES, KEYS)} | changes)


def test_new_values_strides_and_lambdas_are_served_by_one_kernel(monkeypatch):
    table = normal(HEADS, 16)
    assert_attends(attention(*QKV, score_mod=relative(table, 0.5)), weights(relative_bias(table, 0.5)))
    monkeypatch.setattr(Cache, "build_kernel", None)
    others = normal(20, HEADS).T, table[::-1, ::-1], np.broadcast_to(table[0], table.shape)
    for factor, other in enumerate(others):
        out = attention(*QKV, score_mod=relative(other, factor + 1.0))
        assert_attends(out, weights(relative_bias(other, factor + 1.0)))


@pytest.mark.parametrize("how", ["function", "kernel", "prepared"])
def test_a_changed_value_is_never_stale(how):
    def score_mod(score, b, h, q_idx, kv_idx):
        return score + state.factor * table[h, q_idx - kv_idx]

    table, state = normal(HEADS, 16), SimpleNamespace(factor=0.5)
    call = {
        "function": lambda: lambda *arrays: attention(*arrays, score_mod=score_mod),
        "kernel": lambda: flashgen.load(dataclasses.replace(PROBLEM, score_mod=score_mod)),
        "prepared": lambda: flashgen.prepare(attention, *QKV, score_mod=score_mod),
    }[how]()
    for step in range(4):
        if step == 1:
            table *= 2
        elif step == 2:
            table = normal(HEADS, 12)
        elif step == 3:
            state.factor = -1.0
        assert_attends(call(*QKV), weights(relative_bias(table, state.factor)))


def test_after_a_warm_up_a_function_compiles_nothing(monkeypatch):
    flashgen.warmup(dataclasses.replace(PROBLEM, score_mod=relative(normal(HEADS, 20), 0.5)))
    monkeypatch.setattr(Cache, "build_kernel", None)
    table = normal(HEADS, 14)
    assert_attends(attention(*QKV, score_mod=relative(table, 3.0)), weights(relative_bias(table, 3.0)))


def test_a_stored_problem_needs_its_function_again():
    function = relative(normal(HEADS, 16), 0.5)
    kernel = flashgen.load(pickle.loads(pickle.dumps(dataclasses.replace(PROBLEM, score_mod=function))))
    with pytest.raises(ArgumentError, match="pass the function as score_mod="):
        kernel(*QKV)
    with pytest.raises(ArgumentError, match="this kernel serves"):
        kernel(*QKV, score_mod=lambda score, b, h, q_idx, kv_idx: -score)
    assert_same(kernel(*QKV, score_mod=function), attention(*QKV, score_mod=function))


def test_the_new_gradients_are_attributes_and_come_only_when_wanted():
    table, bias, slopes = normal(HEADS, 16), normal(HEADS, 1, KEYS), np.array([0.25, 0.5], np.float32)
    options = {"score_mod": relative(table, 0.5), "mask": bias, "alibi_slopes": slopes}
    saved = DOUT, *QKV, *attention(*QKV, **options, return_lse=True)
    distance = abs(Q_IDX + KEYS - QUERIES - KV_IDX)
    ds = score_gradients(weights(relative_bias(table, 0.5) + bias - slopes[H] * distance))
    dtable = np.zeros(table.shape)
    np.add.at(dtable, (H, Q_IDX - KV_IDX), 0.5 * ds.sum(0, keepdims=True))

    gradients = attention_backward(*saved, **options, bias_grad=True, alibi_grad=True, captured_grad=True)
    _, _, _, dsinks = gradients
    assert dsinks is None and isinstance(gradients, flashgen.Gradients)
    found = gradients.dbias, gradients.dalibi_slopes, *gradients.captured
    exact.assert_close(found, (ds.sum((0, 2))[:, None], -(ds * distance).sum((0, 2, 3)), dtable), 1e-4)
    wanted = {"mask": "bias", "alibi": True, "bias_grad": True, "alibi_grad": True, "backward": True}
    problem = dataclasses.replace(PROBLEM, **wanted, score_mod=options["score_mod"])
    kernel = flashgen.load(dataclasses.replace(problem, score_mod=problem.score_mod.with_gradients()))
    exact.assert_close(kernel(*saved, mask=bias, alibi_slopes=slopes).captured, [dtable], 1e-4)
    plain = flashgen.Gradients(*gradients)
    assert (plain.dbias, plain.dalibi_slopes, plain.captured) == (None, None, ())


def test_dropout_keeps_what_its_seed_says():
    for seed in 7, 2**64 - 3, np.array([-3]):
        keep = keep_mask(int(np.ravel(seed)[0]) % 2**64, 0.25, *GRID)
        assert_attends(attention(*QKV, dropout=0.25, seed=seed), weights() * keep / 0.75)
    assert not attention(*QKV, dropout=1, seed=0).any()


def test_block_lists_hide_what_they_leave_out():
    keep = np.array([[1, 0, 1], [0, 1, 0]], bool)[Q_IDX // 3, KV_IDX // 4]
    assert_attends(attention(*QKV, block_mask=lists([2, 1], [[2, 0], [1, -7]])), weights(keep=keep))


def test_the_strides_of_a_mask_pick_its_class(monkeypatch):
    def build_kernel(cache, variant):
        raise LookupError(variant.spec.dense_mask)

    monkeypatch.setattr(Cache, "build_kernel", build_kernel)
    row = np.zeros(KEYS, bool)
    masks = {False: (row, row[None], np.broadcast_to(row, (QUERIES, KEYS))), True: [np.zeros((QUERIES, KEYS), bool)]}
    for dense, some in masks.items():
        for mask in some:
            with pytest.raises(LookupError, match=str(dense)):
                attention(*QKV, mask=mask, window=(3, 3), softcap=9.0, sinks=[0, 0])


def test_a_kernel_for_key_padding_still_serves_a_dense_mask(monkeypatch, tmp_path):
    monkeypatch.setenv("FLASHGEN_CACHE", str(tmp_path))
    bias, kernel = normal(QUERIES, KEYS), flashgen.load(dataclasses.replace(PROBLEM, mask="bias"))
    monkeypatch.setenv("FLASHGEN_STRICT", "1")
    for call in kernel, attention:
        assert_attends(call(*QKV, mask=bias), weights(bias))
    monkeypatch.setenv("FLASHGEN_STRICT", "0")
    flashgen.warmup(kernel.problem)
    monkeypatch.setattr(Cache, "build_kernel", None)
    assert_attends(attention(*QKV, mask=bias[None]), weights(bias))


@on_standin()
def test_captured_arrays_and_seeds_may_be_on_the_host_or_on_the_gpu():
    cupy = install_doubles()["cupy"]
    cupy.__cuda_array_interface__ = None  # the tracer knows an array by this
    table, arrays = normal(16, HEADS).T, upload(cupy, QKV)
    options = {"dropout": 0.25, "seed": 2**40 + 5}
    expected = attention(*QKV, score_mod=relative(table, 0.5), **options, device="emu:a100")
    on_gpu = cupy.of(table.T.copy()).view(table.shape, (1, HEADS))
    for captured, seed in (table, 2**40 + 5), (on_gpu, cupy.of(np.array([2**40 + 5]))):
        out = attention(*arrays, score_mod=relative(captured, 0.5), dropout=0.25, seed=seed)
        assert_same(out.read(), expected)
    with pytest.raises(ArgumentError, match="q is a NumPy array and an array that score_mod reads"):
        attention(*QKV, score_mod=relative(on_gpu, 0.5))
    stream = new_stream()
    with capturing(stream), pytest.raises(ArgumentError, match="an array that score_mod reads is on the host"):
        attention(*arrays, score_mod=relative(table, 0.5), **options, stream=stream.handle)


GOOD = [1, 1], [[0], [1]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"dropout": p}, "dropout is .*: it must be from 0 to 1") for p in (-0.1, 1.5, float("nan"))),
        ({"dropout": "0.1"}, "it must be a number"),
        ({"dropout": 0.1}, "dropout needs a seed"),
        *(({"dropout": 0.1, "seed": seed}, "pass a whole number") for seed in (0.5, True, 2**64)),
        ({"dropout": 0.1, "seed": np.arange(2)}, "seed has shape"),
        ({"score_mod": np.zeros(3)}, "score_mod is .*: pass a function"),
        ({"block_mask": np.zeros(3)}, "pass the result of flashgen.block_mask"),
        ({"block_mask": lists(*GOOD, seq_lengths=(5, 12))}, "made for 5 queries and 12 keys, and the call has 5 and 9"),
        ({"block_mask": lists([1], [[0]])}, "2 blocks of queries"),
        ({"block_mask": lists([1, 1], [0, 1])}, "it needs a list for each"),
        ({"block_mask": lists([1, 2], GOOD[1])}, r"kv_num_blocks\[0, 0, 1\] is 2"),
        ({"block_mask": lists([1, 1], [[0], [3]])}, "the keys have 3 blocks"),
        ({"block_mask": lists(*GOOD, BLOCK_SIZE=(0, 4))}, "BLOCK_SIZE"),
        ({"block_mask": lists(*GOOD, full_kv_indices=np.zeros((1, 1, 2, 1), int))}, "only one of"),
        ({"block_mask": lists(*GOOD, mask_mod=max), "mask_mod": min}, "combine the two functions"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(ArgumentError, match=message):
        attention(*QKV, **options)


def test_a_gradient_needs_its_input_and_a_reference_its_source():
    saved = DOUT, *QKV, DOUT, normal(BATCH, HEADS, QUERIES)
    for name in "bias_grad", "alibi_grad", "captured_grad":
        with pytest.raises(ArgumentError, match=f"{name} asks for"):
            attention_backward(*saved, **{name: True})
    with pytest.raises(ArgumentError, match="the one that the forward call had"):
        attention_backward(*saved, dropout=0.1)
    with pytest.raises(ArgumentError, match="pass source= too"):
        flashgen.load(PROBLEM, reference=max)
