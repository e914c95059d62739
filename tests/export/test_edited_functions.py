"""The source of a class with functions, block lists, dropout or added gradients states its own launch."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import flashgen as package
from flashgen.checking.compact import BenchmarkInputs
from flashgen.errors import ArgumentError
from flashgen.gpus import GPUS
from flashgen.kernels import variants
from flashgen.kernels.edited import EditedSource
from tests.spec.test_problem_functions import SIZES, documents, everything, scaled

TILE = {"block_m": 64, "block_n": 64}
BACKWARD = replace(everything(), softcap=5, window=(9, 3), head_dim=64, value_dim=64)  # with the longest of names
FORWARD = replace(BACKWARD, backward=False, bias_grad=False, alibi_grad=False, mask="bool")


@pytest.mark.parametrize("family", ["wgmma", "mma", "simt"])
@pytest.mark.parametrize("problem", [FORWARD, BACKWARD], ids=["forward", "backward"])
def test_an_edit_is_launched_as_its_original_is(problem, family, tmp_path):
    gpu, path = GPUS["h100"], tmp_path / "k.cu"
    original = variants(problem, gpu, {"family": family} | ({} if family == "simt" else TILE))[0]
    path.write_text(original.source + "// edited\n")
    edit = EditedSource.read(path)
    variant = edit.variant(problem, gpu, {"splits": original.splits} if "splits" in original.config else {})
    call = BenchmarkInputs(problem, (original.width, original.value_width)).call
    assert variant.schedule(problem, call) == original.schedule(problem, call)
    for other in {"mask_mod": None}, {"score_mod": lambda score, b, h, q, k: score + h}, {"dropout": 0}:
        with pytest.raises(ArgumentError, match="is a kernel for"):
            edit.variant(replace(problem, **other), gpu)


@pytest.mark.slow
def test_a_loaded_edit_gives_the_bits_of_its_original(flashgen):
    problem = package.Problem(**SIZES, score_mod=scaled(), mask_mod=documents(np.arange(40) // 9), dropout=0.25)
    original = package.load(problem, config={"family": "mma", "block_m": 32, "block_n": 32})
    Path("k.cu").write_text(original.source + "// edited\n")
    tensors = np.random.default_rng(0).normal(size=(3, 1, 40, 2, 16)).astype(np.float16)
    assert package.load(problem, source="k.cu")(*tensors, seed=3).tobytes() == original(*tensors, seed=3).tobytes()
