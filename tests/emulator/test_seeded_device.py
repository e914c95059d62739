"""An emulated device's seed tells the backward kernels' ordered additions from their unordered ones."""

import dataclasses

import pytest

from flashgen.checking.backward.inputs import given_for
from flashgen.checking.cases import cases
from flashgen.checking.correctness import run_backward_case
from flashgen.compiler import compile_source
from flashgen.devices.emulated import EmulatedDevice
from flashgen.gpus import GPUS
from flashgen.kernels import variants
from flashgen.problem import Problem


@pytest.mark.parametrize(
    "pins",
    [
        {"family": "mma", "block_m": 32, "block_n": 32},
        pytest.param({"family": "wgmma", "block_m": 64, "bulk_add": True}, marks=pytest.mark.slow),
        pytest.param({"family": "wgmma", "block_m": 64, "bulk_add": False}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_only_a_deterministic_call_repeats_under_other_seeds(pins):
    device = EmulatedDevice("emu", GPUS["h100"])
    variant = variants(Problem(heads=1, seqlen_q=64, head_dim=32, dtype="fp16", backward=True), device.gpu, pins)[0]
    binary, case = compile_source(variant.source, device.gpu.target), cases(variant, "short")[0]
    problem = dataclasses.replace(case.problem, seqlen_q=3 * variant.block_m, seqlen_k=4 * variant.block_n)

    def outcomes(deterministic):
        form = case.backward._replace(deterministic=deterministic, dlse=False)
        chosen = dataclasses.replace(case, problem=problem, recipe="normal", backward=form)
        inputs = chosen.inputs()
        for keys in inputs.k:
            keys[..., ::2] = 13.37  # there the shares of dQ cancel, so the last bits of their sum survive its rounding
        given, found = given_for(chosen, inputs), set()
        for device.seed in (None, 1, 2):
            found.add(run_backward_case(device, variant, binary, chosen, inputs, given)["dq"][0].tobytes())
        return len(found)

    assert outcomes(True) == 1 < outcomes(False)
