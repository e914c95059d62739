"""Smoke tests: each peer computes the problem or refuses it, on PyTorch's CPU kernels and on doubles of the rest.

The doubles follow the libraries' documentation, so only a run on a GPU shows that an adapter fits the real library.
"""

import contextlib
import ctypes
import functools
import sys
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.attention.varlen

from flashgen.bench import PEERS, candidates, suite_for
from flashgen.bench.mixed import MixedInputs, Sequences, bounds
from flashgen.bench.peers import KvSource, Sdpa, Unsupported, timed_pass, unpaged, with_narrow_v
from flashgen.bench.samples import LATENT_O, Samples
from flashgen.checking.compact import Array, BenchmarkInputs
from flashgen.checking.workload import DeviceArrays
from flashgen.devices import open_device
from flashgen.gpus import GPUS
from flashgen.problem import Problem
from flashgen.runtime.arrays.capsule import CPU
from tests.bench import libraries
from tests.devices.contract import upload

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

USUAL = {"batch": 2, "heads": 4, "kv_heads": 2, "seqlen_q": 5, "seqlen_k": 9, "head_dim": 16, "dtype": "fp32"}
# Each with the peers that serve it. "sdpa" stands for the backends that take a mask.
ALL = "sdpa torch-flash flex fa2 fa3 fa4"
MIX = Sequences(2, 1, 9), Sequences(1, 5, 7), Sequences(1, 2, 3)
MIXED = {"varlen": True, "causal": True, "mix": MIX, **bounds(MIX)}
CASES = [
    ({"kv_heads": 4}, ALL),
    ({"causal": True, "seqlen_q": 9}, ALL),
    ({"causal": True}, ALL),
    ({"causal": True, "seqlen_q": 1}, ALL),
    ({"causal": "top_left"}, "sdpa torch-flash flex"),
    ({"causal": "top_left", "seqlen_q": 1}, "sdpa torch-flash flex"),
    ({"causal": "top_left", "window": (1, 0)}, "sdpa flex"),
    ({"causal": True, "window": (2, 0)}, ALL),
    ({"window": (-1, 1)}, ALL),
    ({"window": (1, 2), "seqlen_q": 9}, ALL),
    ({"softcap": 1.5}, "flex fa2 fa3 fa4"),
    ({"alibi": True}, "sdpa flex fa2"),
    ({"alibi": True, "softcap": 1.5, "causal": True}, "flex fa2"),
    ({"sinks": True, "causal": True}, "flex fa4"),
    ({"mask": "bool"}, "sdpa flex"),
    ({"mask": "bias", "causal": True, "alibi": True}, "sdpa flex"),
    ({"mask": "bool", "dense_mask": True}, "sdpa flex"),
    ({"mask": "bias", "dense_mask": True}, "sdpa flex"),
    ({"dropout": 0.1}, ""),
    ({"score_mod": lambda score, b, h, q, k: score * (h + 1) / 3, "softcap": 1.5, "mask": "bias"}, "flex"),
    ({"mask_mod": lambda b, h, q, k: (q - k) % 3 != (b + h) % 3, "causal": True}, "flex"),
    ({"mask_mod": lambda b, h, q, k: q >= k, "block_mask": True}, "flex"),
    ({"mask_mod": lambda b, h, q, k: q >= k, "kvcache": True}, ""),
    ({"value_dim": 8, "window": (2, 2)}, "sdpa flex fa3 fa4"),
    ({"dtype": "fp8", "causal": True, "seqlen_q": 9}, "fa3 fa4"),
    ({"varlen": True, "causal": True, "window": (2, 0)}, "torch-flash flex fa2 fa3 fa4"),
    ({"varlen": True, "causal": "top_left", "alibi": True}, "flex"),
    ({"varlen": True, "causal": True, "page_size": 4}, "torch-flash fa2 fa3 fa4"),
    ({"varlen": True, "causal": True, "page_size": 256}, "torch-flash fa2 fa3 fa4"),
    ({"kvcache": True, "causal": True}, ALL),
    ({"kvcache": True, "causal": True, "seqlen_q": 1, "window": (3, 0)}, ALL),
    ({"causal": "top_left", "seqlen_q": 1, "window": (3, 0), "kvcache": True}, "sdpa torch-flash flex"),
    ({"seqlen_q": 1, "window": (3, 2), "alibi": True}, "sdpa flex fa2"),
    ({"kvcache": True, "seqlen_q": 1, "page_size": 2}, "sdpa torch-flash fa2 fa3 fa4"),
    ({"kvcache": True, "causal": True, "page_size": 256}, "sdpa torch-flash fa2 fa3 fa4"),
    ({"kvcache": True, "causal": True, "page_size": 2, "window": (3, 0)}, "sdpa torch-flash fa2 fa3 fa4"),
    ({"kvcache": True, "seqlen_q": 1, "page_size": 2, "sinks": True}, "flex fa4"),
    ({"kvcache": True, "seqlen_q": 1, "page_size": 2, "dtype": "fp8"}, "fa3 fa4"),
    ({"kvcache": True, "dtype": "bf16", "kv_dtype": "fp8"}, ""),
    ({"dtype": "bf16", "out_dtype": "fp32"}, ""),
    ({"kvcache": True, "page_size": 2, "value_dim": 8, "shared_kv": True}, "sdpa fa3 fa4"),
    ({**MIXED, "page_size": 2}, "torch-flash fa2 fa3 fa4"),
    ({**MIXED, "page_size": 256}, "torch-flash fa2 fa3 fa4"),
]
NAMES = [str({key: callable(value) or value for key, value in fields.items()}) for fields, _ in CASES]
# FlexAttention has no gradients on a CPU.
BACKWARD_CASES = [
    ({"causal": True}, "sdpa torch-flash fa2 fa3 fa4"),
    ({"causal": True, "window": (2, 0), "varlen": True}, "torch-flash fa2 fa3 fa4"),
    pytest.param({"alibi": True, "dtype": "bf16"}, "sdpa fa2", marks=pytest.mark.slow),
    pytest.param({"sinks": True, "softcap": 1.5, "value_dim": 8}, "fa4", marks=pytest.mark.slow),
    pytest.param({"mask": "bool", "dtype": "fp16"}, "sdpa", marks=pytest.mark.slow),
]
MODULES = {"fa2": "flash_attn.flash_attn_interface", "fa3": "flash_attn_interface", "fa4": "flash_attn.cute"}


@functools.cache
def staged(problem, mix=()):
    device = open_device("emu:a100")
    workload, tensors = DeviceArrays(device, MixedInputs(problem, mix) if mix else BenchmarkInputs(problem)), {}
    for name, (shape, dtype) in workload.compact.arrays.items():
        raw = np.empty(shape, dtype).view(np.uint8)
        device.download(workload.address(name), raw)
        tensors[name] = torch.from_numpy(raw).view(getattr(torch, dtype.name))
    return device, Samples(workload, mix), tensors, workload.compact


def error_ratio(peer, mix=(), **fields):
    problem = Problem(**USUAL | fields)
    device, samples, tensors, compact = staged(problem, mix)
    small, keys = {name: tensors[name] for name in compact.small} | candidates._numbers(compact), peer.keys(problem)
    with torch.no_grad():
        given = [tensors[name] for name in (*"qkv", "dout") if name in tensors]
        attend = peer.prepare(problem, small, "cpu")
        if keys is KvSource.UNPAGED:
            given[1:] = [candidates._unpaged(compact, small, pages) for pages in given[1:]]
        timed = timed_pass(attend, *with_narrow_v(problem, given))
        timed()
        results = dict(zip(("dq", "dk", "dv") if problem.backward else ["out"], timed(), strict=True))
    assert all((x.shape, x.dtype) == (tensors[name].shape, tensors[name].dtype) for name, x in results.items())
    if keys is KvSource.LATENT:
        results = {LATENT_O: results["out"]}
    return samples.error_ratio(
        {name: upload(device, x.contiguous().view(torch.uint8).numpy()) for name, x in results.items()}
    )


def assert_right_or_refused(name, fields, serving, monkeypatch, varlen_attn=libraries.varlen_attn):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setattr(torch.nn.attention.varlen, "varlen_attn", varlen_attn)
    if name in MODULES:
        monkeypatch.setitem(sys.modules, MODULES[name], libraries.FLASH_ATTN[name])
    peer = Sdpa("MATH") if name == "sdpa" else PEERS[name]
    if name in serving.split():
        assert error_ratio(peer, **fields) <= 1
    else:
        with pytest.raises(Unsupported):
            error_ratio(peer, **fields)


@pytest.mark.parametrize("name", ALL.split())
@pytest.mark.parametrize(("fields", "serving"), CASES, ids=NAMES)
def test_a_peer_computes_the_problem_or_refuses(name, fields, serving, monkeypatch):
    assert_right_or_refused(name, fields, serving, monkeypatch)


@pytest.mark.parametrize("name", ALL.replace("flex", "").split())
@pytest.mark.parametrize(("fields", "serving"), BACKWARD_CASES, ids=str)
def test_a_peer_computes_the_gradients_or_refuses(name, fields, serving, monkeypatch):
    assert_right_or_refused(name, fields | {"backward": True}, serving, monkeypatch)


@pytest.mark.parametrize(("fields", "serving"), CASES, ids=NAMES)
def test_pytorch_2_11_serves_the_same_problems(fields, serving, monkeypatch):
    assert_right_or_refused("torch-flash", fields, serving, monkeypatch, libraries.older_varlen_attn)


@pytest.mark.parametrize("fields", [{"varlen": True}, {"kvcache": True, "page_size": 256}, {"window": (2, 0)}], ids=str)
def test_the_installed_varlen_attn_takes_the_call(fields):
    problem = Problem(**USUAL | fields)
    *_, tensors, compact = staged(problem)
    meta, peer = {name: tensor.to("meta") for name, tensor in tensors.items()}, PEERS["torch-flash"]
    q, k, v = (meta[name] for name in "qkv")
    if peer.keys(problem) is KvSource.UNPAGED:
        k, v = (unpaged(problem, meta, pages) for pages in (k, v))
    assert peer.prepare(problem, meta, "meta")(q, k, v).shape == compact.arrays["out"].shape


@pytest.mark.parametrize("varlen_attn", [libraries.older_varlen_attn, libraries.varlen_attn])
def test_every_decoding_problem_has_a_peer_that_needs_no_mask(varlen_attn, monkeypatch):
    """At a smaller batch and length. Only the problem with sinks and the latent ones need more than PyTorch's flash."""
    sdpa = torch.nn.functional.scaled_dot_product_attention
    masks = []

    def watched(*tensors, **options):
        masks.append(type(options.get("attn_mask")))
        return sdpa(*tensors, **options)

    for problem in suite_for("decode", GPUS["h100"]).problems:
        name = "flex" if problem.sinks else "fa3" if problem.head_dim > 256 else "torch-flash"
        fields = vars(problem) | {"batch": 2, "seqlen_k": 20, "window": problem.window and (7, 0)}
        with monkeypatch.context() as patch:
            if problem.seqlen_q == 1:  # `causal_lower_right` finds the function by its identity
                patch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
            assert_right_or_refused(name, fields, name, patch, varlen_attn)
    assert set(masks) == {type(None)}


@pytest.mark.parametrize(
    "fields", [{}, {"varlen": True, "shared_kv": True}, {"kvcache": True, "page_size": 4}], ids=str
)
def test_flash_attn_3_gets_latent_attention_as_qv(fields, monkeypatch):
    latent = {"kv_heads": 1, "head_dim": 576, "value_dim": 512, "causal": True}
    assert_right_or_refused("fa3", fields | latent, "fa3", monkeypatch)


def test_cudnn_gets_a_mask_that_is_made_once(monkeypatch):
    monkeypatch.setattr(torch.nn.attention, "sdpa_kernel", lambda backend: contextlib.nullcontext())
    monkeypatch.setitem(sys.modules, "torch.nn.attention.bias", None)
    assert error_ratio(PEERS["cudnn"], causal=True, kvcache=True) <= 1


@pytest.mark.parametrize("name", ["cudnn", "efficient"])
def test_no_other_backend_stands_in(name):
    assert torch.__version__ in PEERS[name].load()
    with pytest.raises(RuntimeError, match=r"No (viable backend|available kernel)"):
        error_ratio(PEERS[name])


def test_flash_attn_3_is_found_in_its_newer_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn_3.flash_attn_interface", libraries.FLASH_ATTN["fa3"])
    assert "flash-attn-3" in PEERS["fa3"].load()


@pytest.mark.parametrize("dtype", [bool, np.int32, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_pytorch_reads_what_it_is_lent(dtype, monkeypatch):
    monkeypatch.setattr(candidates, "CUDA", CPU)
    values = np.arange(6).reshape(2, 3).astype(dtype)
    tensor = candidates._as_tensor(Array(values.shape, values.dtype), values.ctypes.data, 0)
    assert (str(tensor.dtype), tensor.float().tolist()) == (f"torch.{values.dtype}", values.astype(float).tolist())


@pytest.mark.parametrize(
    ("name", "fields", "note"),
    [("torch-flash", {}, "copy of the pages"), ("fa3", {"head_dim": 576, "value_dim": 512}, "first columns of K")],
)
def test_a_lane_says_how_its_keys_differ(name, fields, note, monkeypatch):
    """On the CPU, with no stream and no graph."""
    emulated, samples, tensors, compact = staged(Problem(**USUAL | {"kvcache": True, "page_size": 2} | fields))
    monkeypatch.setitem(sys.modules, MODULES["fa3"], libraries.FLASH_ATTN["fa3"])
    monkeypatch.setattr(candidates, "CUDA", CPU)
    monkeypatch.setattr(candidates, "start_pytorch", lambda device: 0)
    monkeypatch.setattr(torch.cuda, "Stream", lambda: SimpleNamespace(cuda_stream=0))
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    device = SimpleNamespace(synchronize=lambda *stream: None, stopwatch=lambda run, calls, _: run(0, *calls[0]))
    lane = candidates.prepare_peer(
        device, compact, [[tensor.data_ptr() for tensor in tensors.values()]], PEERS[name], False
    )
    ((key, address),) = lane.outputs().items()
    out = np.frombuffer(ctypes.string_at(address, compact.arrays["out"].nbytes), np.uint8)
    assert note in lane.note and samples.error_ratio({key: upload(emulated, out)}) <= 1


@pytest.mark.slow
@pytest.mark.parametrize("fields", [{"mask": "bias", "softcap": 1.5}, {"varlen": True, "window": (2, 0)}], ids=str)
def test_flex_compiled(fields):
    assert "triton" in PEERS["flex"].load()
    assert error_ratio(PEERS["flex"], causal=True, **fields) <= 1
