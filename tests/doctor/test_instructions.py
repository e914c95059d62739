"""The probes of instruction forms: that they cover the kernels, and that each can tell a difference."""

import dataclasses
import functools
import re

import numpy as np
import pytest

from flashgen.compiler import compile_source
from flashgen.devices import open_device
from flashgen.doctor import instructions
from flashgen.gpus import GPUS
from flashgen.kernels import families, variants
from flashgen.problem import Problem
from tests.standin import on_standin

INSTRUCTIONS = re.compile(
    r"\b(?:w?g?mma|ldmatrix|stmatrix|cp|m?bar(?:rier)?|fence|shfl|vote|elect|setmaxnreg|atom|red|mapa|prefetch|nanosleep)"
    r"\.[\w.:]+|\b(?:ld\.acquire|st\.release)[\w.]+|\bcvt[\w.]+e4m3[\w.]+"
    r"|\b(?:griddepcontrol|createpolicy|set)\.[\w.:]+|\b(?:div\.full|sqrt\.approx)\.f32"
    r"|\btcgen05\.[\w.:]+|\b[\w.]+\.f32x2\b"
)
PRODUCT = re.compile(r"(wgmma\.mma_async\S+)\s+\{[^}]*\},\s*(\{[^}]*\}|\S+),([^;]*);")
PLAIN = (
    {"dtype": "fp16", "causal": False},
    {"dtype": "bf16", "causal": True},
    {"dtype": "tf32", "causal": False},
)
FEATURED = (
    {"dtype": "fp8", "causal": True},
    {"dtype": "fp16", "window": (9, 3), "softcap": 3.0, "alibi": True, "sinks": True, "mask": "bool"},
    {"dtype": "bf16", "varlen": True, "causal": True},
    {"dtype": "fp8", "kvcache": True, "page_size": 7},
)
SERVING = (
    {"dtype": "bf16", "varlen": True, "page_size": 1, "seqlen_k": 4096, "kv_dtype": "fp8"},
    {
        "dtype": "bf16",
        "varlen": True,
        "page_size": 16,
        "seqlen_k": 4096,
        "heads": 2,
        "kv_heads": 1,
        "window": (2000, 0),
    },
    {"dtype": "fp16", "kvcache": True, "head_dim": 576, "value_dim": 512, "shared_kv": True},
    {"dtype": "fp16", "head_dim": 192, "backward": True, "seqlen_q": 4096},
)
BACKWARD = (
    {"dtype": "fp16", "causal": True, "backward": True},
    {"dtype": "bf16", "varlen": True, "sinks": True, "backward": True},
)
PROGRAMMABLE = (
    {"mask": "bias", "dense_mask": True, "dropout": 0.1, "score_mod": lambda s, b, h, q, k: s / np.sqrt(k + 1.0)},
    {"backward": True, "mask": "bool", "dense_mask": True, "mask_mod": lambda b, h, q, k: q >= k},
)
HOPPER_FORMS = [
    form for form in instructions.INSTRUCTION_PROBES if 80 not in form.capabilities and 90 in form.capabilities
]
BLACKWELL_FORMS = [
    form for form in instructions.INSTRUCTION_PROBES if 90 not in form.capabilities and 103 in form.capabilities
]

# For a probe's template: a misreading of its instruction, as the text to replace and what takes its place.
MISREADINGS = {
    "wgmma_shared": ("8 * PANEL / 16", "16 * PANEL / 16"),
    "wgmma_registers": ("32 * PANEL)", "8 * PANEL)"),
    "tma_load": ('"r"(2), "r"(1)', '"r"(1), "r"(2)'),
    "stmatrix": ("{%1, %2,", "{%2, %1,"),
    "round_to_e4m3": ("%1, %2;", "%2, %1;"),
    "mma": ("{%8, %9}", "{%9, %8}"),
    "narrow_load": ("nc.s", "nc.u"),
    "approximate": (".f32 %0", ".ftz.f32 %0"),
    "atomic": ("p.counters, 1", "p.counters, 2"),
    "wrapping_counter": ("p.counters, 6", "p.counters, 7"),
    "widen_e4m3": ("(255 - code) << 8 | code", "code << 8 | (255 - code)"),
    "compare_pairs": ("set.eq.", "set.equ."),
    "turns": ("done >= ticket", "done >= 0"),
    "float_atomic": ("thread % 5", "thread % 4"),
    "bulk_load": ("in + 12", "in + 16"),
    "bulk_add": ("wait_group 0", "wait_group.read 0"),
    "wgmma_transposed": ("8 * PANEL / 16", "16 * PANEL / 16"),
    "float_pairs": ("b, {%4, %5}", "b, {%5, %4}"),
    "largest_of_three": ("%2, %3;", "%2, %2;"),
    "tcgen05_load": ("{%0, %1,", "{%1, %0,"),
    "tcgen05_store": ("INPUTS + 8", "INPUTS + 4"),
    "tcgen05_product": ("1 << 14 | 8 * PANEL / 16", "1 << 14"),
}
MISREAD_FORMS = [
    *(form for form in instructions.INSTRUCTION_PROBES if form.template in MISREADINGS and 90 in form.capabilities),
    *(pytest.param(form, marks=pytest.mark.slow) for form in BLACKWELL_FORMS),
]


compiled = functools.cache(compile_source)  # there are more probes than the compiler itself remembers


def ptx_of(source, gpu):
    """Compiles for the GPU's virtual architecture, which leaves out ptxas."""
    return compile_source(source, GPUS[gpu].specific_target.replace("sm_", "compute_")).ptx


def run(form, source=None):
    names = (name for name in ("a100", "rtx4090", "h100", "t4", "b300") if serves(form, GPUS[name]))
    device = open_device(f"emu:{next(names)}")
    binary = compiled(source or form.source, device.gpu.specific_target)
    assert source or binary.ptxas_warning is None
    return instructions.run(device, form, binary)


def serves(form, gpu):
    return gpu.capability in form.capabilities


def with_operand_forms(product):
    """Where A is, and the flags that transpose, as if they were modifiers."""
    opcode, a, others = product.groups()
    return (
        ".".join([opcode, "registers" if a.startswith("{") else "shared", *others.replace(" ", "").split(",")[4:]])
        + ";"
    )


def kernel_sources(gpu, kernels):
    for fields in kernels:
        usual = {"heads": 1, "seqlen_q": 16, "head_dim": 32 if fields.get("dtype") == "fp8" else 16}
        problem = Problem(**usual | fields)
        if fields in SERVING:  # each with the tile that it would have
            family = families(problem.spec, gpu)[0]
            hints = family == "wgmma" and problem.page_size != 1 and not problem.shared_kv
            yield variants(problem, gpu, {"family": family, **({"l2_hints": True} if hints else {})})[0].source
            continue
        for family in families(problem.spec, gpu):
            pins = {"block_m": 64, "block_n": 32} if family == "mma" else {}
            if family == "wgmma":
                pins = {"block_m": 128, "block_n": 32, "ping_pong": True, "cluster": 2 if fields is PLAIN[0] else 1}
            if family == "tcgen05" and not problem.backward:
                pins = {"block_n": 64, "polynomial_eighths": 1, "cluster": 2 if fields is PLAIN[0] else 1}
            if family == "wgmma" and problem.backward:
                pins = (
                    {"block_n": 128, "bulk_add": True} if fields is BACKWARD[0] else {"block_n": 64, "bulk_add": False}
                )
            yield variants(problem, gpu, {"family": family, **pins})[0].source


@pytest.mark.parametrize(
    ("gpu", "kernels", "least", "fp8"),
    [
        ("t4", PLAIN, 7, 0),
        ("a100", PLAIN, 7, 0),
        ("rtx4090", FEATURED, 13, 2),
        ("h100", PLAIN + FEATURED, 38, 4),
        ("h100", BACKWARD[:1], 38, 0),
        *(pytest.param(gpu, BACKWARD, 12, 0, marks=pytest.mark.slow) for gpu in ("t4", "a100", "h100", "b200")),
        pytest.param("b200", PLAIN + FEATURED, 38, 2, marks=pytest.mark.slow),
        pytest.param("b300", PLAIN[:1] + SERVING[:2] + PROGRAMMABLE, 38, 1, marks=pytest.mark.slow),
        pytest.param("h100", SERVING, 30, 1, marks=pytest.mark.slow),
        pytest.param("a100", SERVING[:1], 7, 0, marks=pytest.mark.slow),
        pytest.param("h100", PROGRAMMABLE, 38, 0, marks=pytest.mark.slow),
        pytest.param("t4", FEATURED, 7, 0, marks=pytest.mark.slow),
        pytest.param("a100", FEATURED, 7, 0, marks=pytest.mark.slow),
    ],
)
def test_every_form_in_the_kernels_has_a_probe(gpu, kernels, least, fp8):
    def found_in(modules):
        ptx = re.sub(r"(x\d+b)\.x\d+", r"\1.xN", "".join(modules))  # the repeats of a tensor-memory shape
        return set(INSTRUCTIONS.findall(re.sub(r"m64n\d+k", "m64nNk", PRODUCT.sub(with_operand_forms, ptx))))

    used = found_in(ptx_of(source, gpu) for source in kernel_sources(GPUS[gpu], kernels))
    forms = (form for form in instructions.INSTRUCTION_PROBES if serves(form, GPUS[gpu]))
    probed = found_in(compiled(form.source, GPUS[gpu].specific_target).ptx for form in forms)
    assert len(used) >= least and used - probed == set()
    assert sum("e4m3" in opcode for opcode in used) == fp8


def test_a_probe_fits_120_columns():
    assert max(len(line) for form in instructions.INSTRUCTION_PROBES for line in form.source.splitlines()) <= 120


def test_no_two_probes_share_a_name():
    assert len({form.name for form in instructions.INSTRUCTION_PROBES}) == len(instructions.INSTRUCTION_PROBES)


@pytest.mark.parametrize("form", instructions.INSTRUCTION_PROBES, ids=lambda form: form.name)
def test_a_probe_writes_all_of_its_result(form):
    out = run(form)
    assert (abs(out) < 2**32 - 1).all() and out.min() < out.max()  # the poison is a NaN, or the largest word


@pytest.mark.parametrize("form", MISREAD_FORMS, ids=lambda form: form.name)
def test_a_misread_instruction_changes_the_result(form):
    assert not np.array_equal(run(form, form.source.replace(*MISREADINGS[form.template])), run(form), equal_nan=True)


@pytest.mark.parametrize("form", [form for form in HOPPER_FORMS if form.tensor_map], ids=lambda form: form.name)
def test_a_tma_probe_crosses_both_bounds_of_its_tensor(form):
    chunks = run(form).reshape(form.blocks, 16, form.swizzle // 16, 4)
    outside = (chunks == (form.template == "tma_store")).all(axis=3).sum(axis=2)
    assert outside.tolist() == [[1] * 11 + [form.swizzle // 16] * 5] * form.blocks


@pytest.fixture
def hopper_binaries():
    return [compiled(form.source, GPUS["h100"].target) for form in HOPPER_FORMS]


@on_standin(gpu="h100")
def test_hoppers_probes_pass_through_the_driver_and_name_a_difference(hopper_binaries):
    device = open_device("cuda:0")
    for form, binary in zip(HOPPER_FORMS, hopper_binaries, strict=True):
        assert instructions.compare(device, form, binary).status == "ok", form.name

    # The stand-in runs the cubin, and the emulator the PTX. A wrong panel distance spares the first 16 columns.
    cubin = compile_source(form.source.replace("32 * PANEL)", "8 * PANEL)"), device.gpu.specific_target).cubin
    finding = instructions.compare(device, form, dataclasses.replace(binary, cubin=cubin))
    assert finding.status == "failed" and "word 8 of thread 0" in finding.detail


@pytest.fixture
def blackwell_binaries():
    return [compiled(form.source, "sm_103a") for form in BLACKWELL_FORMS]


@on_standin(gpu="b300")
def test_blackwells_probes_pass_through_the_driver(blackwell_binaries):
    device = open_device("cuda:0")
    for form, binary in zip(BLACKWELL_FORMS, blackwell_binaries, strict=True):
        assert instructions.compare(device, form, binary).status == "ok", form.name
