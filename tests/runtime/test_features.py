"""Each option of a dense call reaches the kernel, in each form that it may be given."""

import numpy as np
import pytest
import torch

import flashgen
from flashgen.devices import open_device
from flashgen.errors import ArgumentError
from tests.runtime.cases import EMULATED, assert_same, emulated
from tests.runtime.exact import BF16, FP8, assert_close, batched, normal

pytestmark = pytest.mark.usefixtures("unverified")

Q, K, V = normal(2, 5, 4, 16), normal(2, 9, 2, 16), normal(2, 9, 2, 24)
SLOPES, SINKS = abs(normal(2, 4, dtype=np.float32)), normal(4, dtype=np.float32)
EVERYTHING = {"window": (3, 1), "softcap": 2.0, "alibi_slopes": SLOPES, "sinks": SINKS, "mask": normal(2, 4, 5, 9) > -1}
FP8_INPUTS = [array.astype(FP8) for array in (Q, K, K[::-1])]
DESCALES = {"q_descale": np.float32([[0.5], [1]]), "k_descale": np.float32([0.25, 0.5]), "v_descale": SLOPES[:, :2]}


def fp8_expected(q_descale, k_descale, v_descale):
    factors = [np.broadcast_to(factor, (2, 2))[:, None, :, None] for factor in (q_descale, k_descale, v_descale)]
    factors[0] = factors[0].repeat(2, 2)
    return batched(*(array.astype(float) * factor for array, factor in zip(FP8_INPUTS, factors, strict=True)))


@pytest.mark.parametrize("device", ["emu:a100", "emu:h100"])
def test_every_feature_at_once(device):
    assert_close(
        flashgen.attention(Q, K, V, **EVERYTHING, return_lse=True, device=device), batched(Q, K, V, **EVERYTHING)
    )


@pytest.mark.parametrize(
    "changed",
    [
        {"mask": np.array(True)},
        {"mask": normal(9) > 0},
        {"mask": normal(5, 1) > 0},
        {"mask": normal(4, 1, 9) > 0},
        {"mask": (normal(9, 5, 4, 2) > 0).T[..., ::-1]},
        {"alibi_slopes": [1, 0.5, 0, 2], "sinks": (0, 3, -np.inf, 1.5)},
        {"alibi_slopes": SLOPES.T.copy().T.astype(np.float64), "sinks": SINKS.astype(BF16)},
        {"window": [np.int64(0), 6], "softcap": 1},
    ],
)
def test_other_forms_of_the_options(changed):
    options = EVERYTHING | changed
    assert_close(emulated(Q, K, V, **options, return_lse=True), batched(Q, K, V, **options))


def test_the_layout_does_not_turn_the_mask():
    out = emulated(*(array.swapaxes(1, 2) for array in (Q, K, V)), layout="bhsd", **EVERYTHING)
    assert_same(out.swapaxes(1, 2), emulated(Q, K, V, **EVERYTHING))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_bias(dtype):
    bias = np.where(normal(5, 9) > 1, -np.inf, normal(4, 5, 9)).astype(dtype)
    assert_close(emulated(Q, K, V, mask=bias, return_lse=True), batched(Q, K, V, mask=bias))


def test_a_broadcast_mask_stays_small_and_hides_nan_in_the_padding(monkeypatch):
    keep = np.arange(9) < np.array([4, 9])[:, None]
    options = EVERYTHING | {"mask": np.broadcast_to(keep[:, None, None], (2, 4, 5, 9))}
    k, v = (np.where(keep[..., None, None], array, np.nan) for array in (K, V))
    device, masks = open_device(EMULATED), []
    upload = device.upload
    monkeypatch.setattr(device, "upload", lambda *given: (masks.append(given[1]), upload(*given)))
    assert_close(emulated(Q, k, v, **options, return_lse=True), batched(Q, K, V, **options))
    assert [data.size for data in masks if data.dtype == bool] == [keep.size]


def test_with_no_keys_the_lse_is_the_sink():
    out, lse = emulated(Q, K[:, :0], V[:, :0], sinks=SINKS, return_lse=True)
    assert_same(out, np.zeros((2, 5, 4, 24), np.float16))
    assert_same(lse, np.broadcast_to(SINKS[:, None], (2, 4, 5)))
    assert_same(emulated(Q, K[:, :0], V[:, :0], sinks=SINKS), out)


@pytest.mark.parametrize("device", ["emu:a100", "emu:h100"])
@pytest.mark.parametrize("descales", [DESCALES, {"q_descale": 0.5, "k_descale": np.float32(0.25), "v_descale": 2}])
def test_fp8(device, descales):
    for options, dtype in [({}, BF16), ({"out_dtype": np.float16}, np.float16)]:
        out, lse = flashgen.attention(*FP8_INPUTS, **descales, **options, return_lse=True, device=device)
        assert out.dtype == dtype
        assert_close((out, lse), fp8_expected(**descales), 0.08)


def test_fp8_tensors_and_an_out_that_sets_the_dtype():
    tensors = [torch.from_numpy(array.view(np.uint8).copy()).view(torch.float8_e4m3fn) for array in FP8_INPUTS]
    out = torch.empty(2, 5, 4, 17, dtype=torch.half)[..., 1:]
    emulated(*tensors, v_descale=torch.tensor(2.0), out=out)
    assert_same(out.numpy(), emulated(*FP8_INPUTS, v_descale=2.0, out_dtype="fp16"))


def test_a_kernel_takes_its_problems_window_and_cap():
    sizes = {"batch": 2, "heads": 4, "kv_heads": 2, "seqlen_q": 5, "seqlen_k": 9, "head_dim": 16, "value_dim": 24}
    problem = flashgen.Problem(**sizes, window=(3, 1), softcap=2, alibi=True, sinks=True, mask="bool")
    kernel = flashgen.load(problem, device=EMULATED)
    arrays = {name: EVERYTHING[name] for name in ("alibi_slopes", "sinks", "mask")}
    assert_same(kernel(Q, K, V, **arrays), emulated(Q, K, V, **EVERYTHING))
    other = arrays | {"window": (1, 0), "softcap": 9.0}
    assert_close(kernel(Q, K, V, **other, return_lse=True), batched(Q, K, V, **other))
    for wrong in ({"softcap": 0}, {"window": (-1, -1)}, {"sinks": None}, {"cache_seqlens": 3}):
        with pytest.raises(ArgumentError, match=f"this kernel serves {problem.spec}"):
            kernel(Q, K, V, **arrays | wrong)
