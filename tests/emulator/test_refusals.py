"""PTX that the emulator does not know, and launches that the driver would refuse."""

import pytest

from flashgen.emulator import Hazard, Program
from tests.emulator.harness import HEADER, launch


def module(body="", directives="", target="sm_80"):
    registers = ".reg .b32 r; .reg .b64 p;"
    return Program(f"{HEADER.replace('sm_80', target)}.entry kernel(.param .u32 n) {directives} {{{registers} {body}}}")


@pytest.mark.parametrize(
    "body",
    [
        "frobnicate.b32 r, r;",
        "add.sat.s32 r, r, r;",
        "add.s32 r, r;",
        "add.s32 r, r, p;",
        "add.s32 r, r, undeclared;",
        "ld.acquire.cta.shared.u32 r, [p];",
        "red.global.max.f32 [p], r;",
        "cp.reduce.async.bulk.tensor.1d.global.shared::cta.add.bulk_group [p, {r}], [r];",
        "ld.global.v2.u32 {r, r, r}, [p];",
        "mov.u32 r, %clock;",
        "mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {r, r}, {r, r, r, r}, {r, r}, {r, r};",
        "cvt.rn.e4m3x2.f32 r, r, r;",
        "wgmma.mma_async.sync.aligned.m64n8k32.f32.e4m3.e4m3 {r, r, r, r}, p, p, 1, 1, 1, 0, 1;",
        "wgmma.mma_async.sync.aligned.m64n8k16.f32.e4m3.e4m3 {r, r, r, r}, p, p, 1, 1, 1;",
        "cp.async.cg.shared.global [r], [p], 8;",
        "bar.arrive 1;",
        "bra NOWHERE;",
        "{ ret;",
    ],
)
def test_what_is_not_modelled_is_an_error(body):
    with pytest.raises(Hazard, match="unsupported: the emulator does not model"):
        module(body)


@pytest.mark.parametrize(
    ("parts", "allowed", "refused"),
    [
        ({}, {"blocks": 1}, {"blocks": 0}),
        ({}, {"blocks": (1, 65535, 1), "chosen": [0]}, {"blocks": (1, 65536, 1), "chosen": [0]}),
        ({}, {"blocks": 2**31 - 1, "chosen": [2**31 - 2]}, {"blocks": 2**31, "chosen": [0]}),
        ({}, {"blocks": 2, "chosen": [1]}, {"blocks": 2, "chosen": [2]}),
        ({}, {"threads": (32, 32, 1)}, {"threads": (32, 33, 1)}),
        ({}, {"entry": "kernel"}, {"entry": "other"}),
        ({"directives": ".maxntid 128, 1, 1 .minnctapersm 2"}, {"threads": 128}, {"threads": 129}),
        ({"directives": ".reqntid 64"}, {"threads": 64}, {"threads": 32}),
        ({"body": ".shared .b32 s[256];"}, {"shared_bytes": 162 * 1024}, {"shared_bytes": 162 * 1024 + 1}),
        ({}, {"gpu": "rtx5090"}, {"gpu": "t4"}),
        ({"target": "sm_90a"}, {"gpu": "h100"}, {"gpu": "b200"}),
        ({"target": "sm_100f"}, {"gpu": "b200"}, {"gpu": "rtx5090"}),
    ],
)
def test_launch_limits(parts, allowed, refused):
    program = module(**parts)
    assert launch(program, **allowed).instructions > 0
    with pytest.raises(Hazard) as caught:
        launch(program, **refused)
    assert caught.value.kind == "launch"


@pytest.mark.parametrize("arguments", [[bytes(8)], [1, 2]])
def test_arguments_must_fit_the_parameters(arguments):
    with pytest.raises(Hazard, match=r"kernel takes \[4\]"):
        launch(module(), *arguments)
