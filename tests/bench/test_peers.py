"""Each peer either computes the very problem or refuses it: on PyTorch's CPU kernels, and on models of the others."""

import functools
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.attention.varlen

from flashgen.bench import PEERS, lanes
from flashgen.bench.peers import Refusal, Sdpa, timed_pass
from flashgen.bench.samples import Samples
from flashgen.checking.compact import Array, Compact
from flashgen.checking.workload import Workload
from flashgen.devices import open_device
from flashgen.problem import Problem
from flashgen.runtime.arrays.capsule import CPU
from tests.bench import libraries
from tests.devices.contract import upload

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

USUAL = {"batch": 2, "heads": 4, "kv_heads": 2, "seqlen_q": 5, "seqlen_k": 9, "head_dim": 16, "dtype": "fp32"}
# Each with the peers that serve it. "sdpa" stands for the backends that take a mask.
ALL = "sdpa torch-flash flex fa2 fa3 fa4"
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
    ({"value_dim": 8, "window": (2, 2)}, "sdpa flex fa3 fa4"),
    ({"dtype": "fp8", "causal": True, "seqlen_q": 9}, "fa3 fa4"),
    ({"varlen": True, "causal": True, "window": (2, 0)}, "torch-flash flex fa2 fa3 fa4"),
    ({"varlen": True, "causal": "top_left", "alibi": True}, "flex"),
    ({"varlen": True, "causal": True, "page_size": 4}, "torch-flash fa2 fa3 fa4"),
    ({"kvcache": True, "causal": True}, ALL),
    ({"kvcache": True, "causal": True, "seqlen_q": 1, "window": (3, 0)}, ALL),
    ({"kvcache": True, "seqlen_q": 1, "page_size": 2}, "torch-flash fa2 fa3 fa4"),
    ({"kvcache": True, "seqlen_q": 1, "page_size": 2, "dtype": "fp8"}, "fa3 fa4"),
]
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
def staged(problem):
    device = open_device("emu:a100")
    workload, tensors = Workload(device, Compact(problem)), {}
    for name, (shape, dtype) in workload.compact.arrays.items():
        raw = np.empty(shape, dtype).view(np.uint8)
        device.download(workload.address(name), raw)
        tensors[name] = torch.from_numpy(raw).view(getattr(torch, dtype.name))
    return device, Samples(workload), tensors, {name: tensors[name] for name in workload.compact.small}


def error_ratio(peer, **fields):
    problem = Problem(**USUAL | fields)
    device, samples, tensors, small = staged(problem)
    with torch.no_grad():
        given = (tensors[name] for name in (*"qkv", "dout") if name in tensors)
        timed = timed_pass(peer.prepare(problem, small, "cpu"), *given)
        timed()
        results = dict(zip(("dq", "dk", "dv") if problem.backward else "o", timed(), strict=True))
    assert all((x.shape, x.dtype) == (tensors[name].shape, tensors[name].dtype) for name, x in results.items())
    return samples.error_ratio(
        {name: upload(device, x.contiguous().view(torch.uint8).numpy()) for name, x in results.items()}
    )


def assert_right_or_refused(name, fields, serving, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setattr(torch.nn.attention.varlen, "varlen_attn", libraries.varlen_attn)
    if name in MODULES:
        monkeypatch.setitem(sys.modules, MODULES[name], libraries.FLASH_ATTN[name])
    peer = Sdpa("MATH") if name == "sdpa" else PEERS[name]
    if name in serving.split():
        assert error_ratio(peer, **fields) <= 1
    else:
        with pytest.raises(Refusal):
            error_ratio(peer, **fields)


@pytest.mark.parametrize("name", ALL.split())
@pytest.mark.parametrize(("fields", "serving"), CASES, ids=[str(fields) for fields, _ in CASES])
def test_a_peer_computes_the_problem_or_refuses(name, fields, serving, monkeypatch):
    assert_right_or_refused(name, fields, serving, monkeypatch)


@pytest.mark.parametrize("name", ALL.replace("flex", "").split())
@pytest.mark.parametrize(("fields", "serving"), BACKWARD_CASES, ids=str)
def test_a_peer_computes_the_gradients_or_refuses(name, fields, serving, monkeypatch):
    assert_right_or_refused(name, fields | {"backward": True}, serving, monkeypatch)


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
    monkeypatch.setattr(lanes, "CUDA", CPU)
    values = np.arange(6).reshape(2, 3).astype(dtype)
    tensor = lanes._lend(Array(values.shape, values.dtype), values.ctypes.data, 0)
    assert (str(tensor.dtype), tensor.float().tolist()) == (f"torch.{values.dtype}", values.astype(float).tolist())


@pytest.mark.slow
@pytest.mark.parametrize("fields", [{"mask": "bias", "softcap": 1.5}, {"varlen": True, "window": (2, 0)}], ids=str)
def test_flex_compiled(fields):
    assert "triton" in PEERS["flex"].load()
    assert error_ratio(PEERS["flex"], causal=True, **fields) <= 1
