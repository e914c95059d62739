"""The Python time of vLLM's back end FLASHGEN: `python benchmarks/vllm_overhead.py [FOLDER]`.

It installs vLLM into the folder, by default a temporary one. The driver and the tensors are those of call_overhead.py.
"""

import itertools
import os
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

ROOT = Path(__file__).parents[1]
CALLS, REPEATS, LAYERS = 10, 60, 32


def measure():
    import torch

    from flashgen import attention_varlen, prepare
    from flashgen.runtime.arrays.libraries import PyTorch
    from tests.integrations.vllm.server import HEADS, KV_HEADS, Server

    PyTorch.gpu = lambda library, name, array: int(array.is_cpu + array.get_device())
    torch._C._cuda_getCurrentRawStream = abs

    server = Server(dim=128, engine={"max_model_len": 4096, "max_num_batched_tokens": 4096})
    server.lengths[:] = 2000
    server.schedule(61, 1, 1, 1)
    layer, builder, described = server.layer, server.builder, server.describe()
    step, impl = builder.build(0, described), layer.impl

    with torch.inference_mode():
        q, out = torch.empty(2, 4096, HEADS, 128, dtype=torch.half)
        k, v = torch.empty(2, 64, KV_HEADS, 128, dtype=torch.half)
        # More sizes than the back end remembers, so that none recurs.
        forms = itertools.cycle([(q[:tokens], out[:tokens]) for tokens in range(2049, 4097)])

        caches, offsets = impl._caches(layer.kv_cache), step.query_start_loc
        paged = {"block_table": step.block_table, "seqused_k": step.seq_lens, "causal": True}

        def attend(q=q[:3000], out=out[:3000]):
            impl.forward(layer, q, k, v, layer.kv_cache, step, out)

        def attend_in_each_layer(*arrays):
            for _ in range(LAYERS):
                attend(*arrays)

        def prepare_at(q, out):
            prepare(attention_varlen, q, *caches, offsets, out=out, **paged)

        cases = {
            "a step's metadata": lambda: builder.build(0, described),
            "a layer's append": lambda: impl.do_kv_cache_update(layer, k, v, layer.kv_cache, step.slot_mapping),
            "a layer's attention": attend,
            "`prepare`, at new sizes": lambda: prepare_at(*next(forms)),
            f"attention in {LAYERS} layers, at new sizes": lambda: attend_in_each_layer(*next(forms)),
            "the same, at sizes that recur": attend_in_each_layer,
            "for scale, adding two small tensors": lambda: server.seq_lens + server.seq_lens,
        }
        for name, call in cases.items():
            seconds = min(timeit.repeat(call, number=CALLS, repeat=REPEATS, timer=time.process_time))
            print(f"  {name:40}{seconds / CALLS * 1e6:7.1f} µs")


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))
    from tests.integrations.vllm.installation import install, variables
    from tests.standin import OPTIONS_VARIABLE, environment

    if OPTIONS_VARIABLE in os.environ:
        measure()
    else:
        with tempfile.TemporaryDirectory() as temporary:
            install(folder := Path(sys.argv[1] if sys.argv[1:] else temporary).resolve())
            settings = {"FLASHGEN_VERIFY": "0", "FLASHGEN_CACHE": temporary, "VLLM_LOGGING_LEVEL": "ERROR"}
            # The GPU's allocator keeps its memory, so the C library must not map each call's scratch anew.
            settings |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**32)}
            standin = variables(folder, environment(gpu="h100", idle=True))
            subprocess.run([sys.executable, __file__], env=standin | settings, check=True)
