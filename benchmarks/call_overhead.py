"""The time that one call spends in Python: `python benchmarks/call_overhead.py`. It needs gcc and PyTorch, but no GPU.

The bindings are real, and the driver behind them is the tests' stand-in with launches that do nothing. The tensors
are real CPU tensors that flashgen is told are on a GPU, so their allocation and attribute reads are PyTorch's own.
An A100 runs the mma family. An H100 runs wgmma, whose calls also pass tensor maps and may take a tile counter.
"""

import itertools
import math
import os
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

ROOT = Path(__file__).parents[1]
SPAN_SECONDS, REPEATS = 5e-4, 400  # short spans, so that on a busy machine some are not interrupted
STARTS = 10
IMPORTING = """
from time import perf_counter
start = perf_counter()
import flashgen
imported = perf_counter()
flashgen.attention
print(imported - start, perf_counter() - imported)
"""


def measure_import():
    """Each in a new process, which has imported neither NumPy nor PyTorch."""
    runs = [subprocess.check_output([sys.executable, "-c", IMPORTING], cwd=ROOT).split() for _ in range(STARTS)]
    names = "import flashgen", "then the first flashgen.attention"
    for name, seconds in zip(names, zip(*runs, strict=True), strict=True):
        print(f"{name:46}{min(map(float, seconds)) * 1e3:7.1f} ms")


def report(cases):
    """The cases take turns, so that a busy moment affects them all alike."""
    counts = {name: math.ceil(SPAN_SECONDS / min(timeit.repeat(call, number=1, repeat=100))) for name, call in cases}
    rounds = [[timeit.timeit(call, number=counts[name]) / counts[name] for name, call in cases] for _ in range(REPEATS)]
    for name, seconds in zip(counts, zip(*rounds, strict=True), strict=True):
        print(f"  {name:44}{min(seconds) * 1e6:7.1f} µs")


def measure():
    import torch

    from flashgen import Problem, attention, attention_backward, attention_with_kvcache, block_mask, load, prepare
    from flashgen.devices import open_device
    from flashgen.runtime import dispatch, fast_paths
    from flashgen.runtime.arrays.libraries import PyTorch
    from flashgen.spec.tracer import operands, trace

    # The same two attribute reads as for a CUDA tensor, and a builtin where a CUDA build has its own.
    PyTorch.gpu = lambda library, name, array: int(array.is_cpu + array.get_device())
    torch._C._cuda_getCurrentRawStream = abs

    q, k, v, out = torch.zeros(4, 1, 64, 8, 64, dtype=torch.bfloat16)
    kernel = load(Problem(heads=8, seqlen_q=64, head_dim=64, dtype="bf16", causal=True))
    prepared = prepare(attention, q, k, v, causal=True)
    # More lengths than flashgen keeps plans for, so that no step of this decoding loop is like a remembered one.
    cache, token = torch.empty(1, 4096, 8, 64, dtype=torch.bfloat16), q[:, :1]
    prefixes = itertools.cycle([cache[:, :length] for length in range(2049, 4097)])

    def decode():
        keys = next(prefixes)
        attention(token, keys, keys, causal=True)

    # More tiles than SMs, which a causal wgmma kernel deals out with a counter.
    many = torch.zeros(1, 1, 512, 64, dtype=torch.bfloat16)
    # More addresses than flashgen keeps tensor maps for.
    rows = torch.empty(1, 8192 + 64, *cache.shape[2:], dtype=cache.dtype)
    moving = itertools.cycle([rows[:, start : start + 64] for start in range(8192)])

    def moved():
        arrays = next(moving)
        attention(arrays, arrays, arrays, causal=True)

    # A server's step of decoding: a paged cache, with its lengths and its table on the device.
    k_pages, v_pages = torch.empty(2, 256, 16, 2, 64, dtype=torch.bfloat16)
    paged = {"cache_seqlens": torch.zeros(1, dtype=torch.int32), "block_table": torch.zeros(1, 256, dtype=torch.int32)}
    new_k, new_v = torch.zeros(2, 1, 1, 2, 64, dtype=torch.bfloat16)

    def step(**rows):
        attention_with_kvcache(token, k_pages, v_pages, causal=True, **paged, **rows)

    prepared_step = prepare(attention_with_kvcache, token, k_pages, v_pages, causal=True, **paged)
    lse, learned = torch.zeros(1, 8, 64), q.clone().requires_grad_()

    def train():
        torch.autograd.grad(attention(learned, k, v, causal=True, device="cuda"), learned, out)

    class Idle(torch.autograd.Function):
        forward, backward = staticmethod(lambda _, x: torch.empty_like(x)), staticmethod(lambda _, grad: grad)

    slopes, documents, window = torch.zeros(8), torch.zeros(64, dtype=torch.int32), 16

    def alibi(score, b, h, q_idx, kv_idx):
        return score + slopes[h] * (kv_idx - q_idx)

    def same_document(b, h, q_idx, kv_idx):
        return (documents[q_idx] == documents[kv_idx]) & (q_idx - kv_idx <= window)

    offsets = itertools.count()

    def shifted():
        offset = next(offsets)
        return lambda score, b, h, q_idx, kv_idx: score + slopes[h] * (kv_idx - q_idx - offset)

    def doubled():
        offset = next(offsets)
        return lambda score, b, h, q_idx, kv_idx: score + slopes[h] * (kv_idx - q_idx - 2 * offset)

    def clamped():
        """Python branches on this number, so each call is traced."""
        offset = next(offsets)
        return lambda score, b, h, q_idx, kv_idx: score + slopes[h] * (kv_idx - q_idx - max(offset, 1))

    class Alibi:
        """Any of an object's attributes may change unseen, so each call is traced."""

        def __call__(self, *arguments):
            return alibi(*arguments)

    def trace_and_call():
        first_trace(clamped())
        attention(q, k, v, causal=True)

    def first_trace(function):
        operands._RESULTS.clear()  # a repeated trace finds its operations' results here
        trace(function, "score")

    with_score_mod = prepare(attention, q, k, v, causal=True, score_mod=alibi)
    with_mask_mod = prepare(attention, q, k, v, causal=True, mask_mod=same_document)
    with_both = prepare(attention, q, k, v, causal=True, score_mod=alibi, mask_mod=same_document)
    blocks = block_mask(same_document, None, None, 64, 64, like=q)
    with_block_mask = prepare(attention, q, k, v, causal=True, block_mask=blocks)
    # These have too many tiles for one launch to make their lists.
    large_blocks = block_mask(same_document, None, None, 4096, 4096, like=q)
    large = prepare(attention, cache, cache, cache, causal=True)
    large_with_mask_mod = prepare(attention, cache, cache, cache, causal=True, mask_mod=same_document)
    large_with_both = prepare(attention, cache, cache, cache, causal=True, score_mod=alibi, mask_mod=same_document)
    large_with_block_mask = prepare(attention, cache, cache, cache, causal=True, block_mask=large_blocks)

    print(f"{open_device(0).gpu.name}, {kernel.config['family']}")
    cases = {
        "attention": lambda: attention(q, k, v, causal=True),
        "attention, with the LSE": lambda: attention(q, k, v, causal=True, return_lse=True),
        "attention, with out=": lambda: attention(q, k, v, causal=True, out=out),
        "a loaded kernel": lambda: kernel(q, k, v),
        "a prepared call": lambda: prepared(q, k, v),
        "attention, with more tiles than SMs": lambda: attention(many, many, many, causal=True),
        "attention, at new addresses each call": moved,
        "attention, at a new length each call": decode,
        "decoding from a paged cache": step,
        "decoding, with an append": lambda: step(k=new_k, v=new_v),
        "decoding, as a prepared call": lambda: prepared_step(token, k_pages, v_pages, **paged),
        "attention_backward": lambda: attention_backward(out, q, k, v, out, lse, causal=True),
        "both passes, through autograd": train,
        "the same, for a function that does nothing": lambda: torch.autograd.grad(Idle.apply(learned), learned, out),
        "attention, with dropout": lambda: attention(q, k, v, causal=True, dropout=0.1),
        "attention, with a score function": lambda: attention(q, k, v, causal=True, score_mod=alibi),
        "attention, with it as a callable object": lambda: attention(q, k, v, causal=True, score_mod=Alibi()),
        "the score function's first trace": lambda: first_trace(alibi),
        "its repeated trace": lambda: trace(alibi, "score"),
        "a prepared call, with that function": lambda: with_score_mod(q, k, v),
        "attention, with a number that changes": lambda: attention(q, k, v, causal=True, score_mod=shifted()),
        "attention, with arithmetic on that number": lambda: attention(q, k, v, causal=True, score_mod=doubled()),
        "attention, with a branch on that number": lambda: attention(q, k, v, causal=True, score_mod=clamped()),
        "its first trace, and then a plain call": trace_and_call,
        "attention, with a mask function": lambda: attention(q, k, v, causal=True, mask_mod=same_document),
        "the mask function's trace alone": lambda: trace(same_document, "mask"),
        "a prepared call, with this function": lambda: with_mask_mod(q, k, v),
        "a prepared call, with both functions": lambda: with_both(q, k, v),
        "a prepared call, with its block mask": lambda: with_block_mask(q, k, v),
        "a prepared call on 4096 tokens": lambda: large(cache, cache, cache),
        "the same, with the mask function": lambda: large_with_mask_mod(cache, cache, cache),
        "the same, with both functions": lambda: large_with_both(cache, cache, cache),
        "the same, with its block mask": lambda: large_with_block_mask(cache, cache, cache),
        "for scale, adding two small tensors": lambda: token + token,
    }
    report(cases.items())

    fast_paths.CALLS_BEFORE_TRACING = math.inf
    dispatch.DISPATCHERS["attention"] = dispatch.BestKernel(dispatch.DENSE)
    report([("the full path", cases["attention"]), ("the full path, at a new length each call", decode)])


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))
    from tests.standin import OPTIONS_VARIABLE, environment

    if OPTIONS_VARIABLE in os.environ:
        measure()
    else:
        measure_import()
        with tempfile.TemporaryDirectory() as folder:
            for gpu in ("a100", "h100"):
                variables = {**environment(gpu=gpu, idle=True), "FLASHGEN_VERIFY": "0", "FLASHGEN_CACHE": folder}
                subprocess.run([sys.executable, __file__], env=variables, check=True)
