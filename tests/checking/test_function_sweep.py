"""The check passes correct kernels where functions meet other features, hard domains and the widest heads."""

import numpy as np
import pytest

from flashgen.checking.correctness import check_cases
from flashgen.compiler import compile_source
from flashgen.devices import open_device
from flashgen.gpus import GPUS
from flashgen.kernels import variants
from flashgen.problem import Problem
from tests.checking.test_function_reference import HARD_DOMAINS, MASKS, SCORE_MODS

SMALL = {"family": "mma", "block_m": 32, "block_n": 32, "stages": 2}
BACKWARD = {"backward": True}


def rounding_decides(b, h, q_idx, kv_idx):
    return np.log(q_idx + 1.0) >= np.log(kv_idx + 1.0)


def index_from_score(score, b, h, q_idx, kv_idx, table=np.ones(8, np.float32)):  # noqa: B008
    return score + table[score.astype(np.int32)]


CLASSES = {
    **{name: ({"score_mod": function, **BACKWARD}, SMALL) for name, function in HARD_DOMAINS.items()},
    "a pole": ({"score_mod": lambda s, b, h, q, k: s / (q - k), "dtype": "bf16", **BACKWARD}, SMALL),
    "a mask that rounding decides": ({"mask_mod": rounding_decides, **BACKWARD}, SMALL),
    "an index that rounding decides": ({"score_mod": index_from_score, "captured_grad": True, **BACKWARD}, SMALL),
    "ragged gradients": (
        {"score_mod": SCORE_MODS["forgetting"], "captured_grad": True, "varlen": True, "dropout": 0.1, **BACKWARD},
        {"family": "simt", "block_m": 16, "block_n": 16},
    ),
    "an fp8 cache": (
        {"score_mod": SCORE_MODS["graph_spatial"], "mask_mod": MASKS["tree"], "dtype": "fp8", "head_dim": 32}
        | {"kvcache": True, "page_size": 16, "kv_heads": 1, "sinks": True, "window": (9, 9), "softcap": 5},
        SMALL | {"splits": 2},
    ),
    "head dim 512": ({"head_dim": 512, "causal": True, **BACKWARD}, {"family": "mma"}),
    "head dim 512 with dropout": ({"head_dim": 512, "dropout": 0.1, **BACKWARD}, {"family": "mma"}),
    "head dim 512 in fp32": ({"head_dim": 512, "dtype": "fp32", **BACKWARD}, {"family": "simt"}),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", CLASSES)
def test_a_correct_kernel_passes_the_full_check(name):
    fields, pins = CLASSES[name]
    variant = variants(Problem(**{"heads": 2, "seqlen_q": 256, "head_dim": 16} | fields), GPUS["h100"], pins)[0]
    binary = compile_source(variant.source, variant.target)
    assert 0.001 < check_cases(open_device("emu:h100"), variant, binary, "full") <= 1
