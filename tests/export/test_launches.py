"""The C launcher beside Python's planning, over random sizes and strides. Overflow in C traps."""

import dataclasses
import random
import struct

import pytest

from flashgen.emulator import encode_tensor_map
from flashgen.errors import ArgumentError
from flashgen.export import bundle
from flashgen.export.arrays import MAX_STRIDE
from flashgen.gpus import GPUS
from flashgen.kernels import Call, Strides, families, variants
from flashgen.kernels.append import plan_plain_append
from flashgen.kernels.copy import View
from flashgen.problem import MAX_SIZE, Problem
from flashgen.spec.args import TableStride
from flashgen.spec.dtypes import storage_of
from tests.export.exported import STRICT, run, stride_field
from tests.export.recorder import NO_KERNELS, Recorder, Seen, launcher, with_addresses
from tests.standin import on_standin

CALLS = 120
FEATURES = {"window": (9, 5), "softcap": 30, "alibi": True, "sinks": True}
MMA, SIMT = {"family": "mma"}, {"family": "simt", "block_m": 32, "block_n": 32}
FORWARD = [
    ({"persistent": True, "cluster": 2}, {}),
    ({"persistent": False}, {"mask": "bias", **FEATURES}),
    ({"persistent": True}, {"varlen": True, "causal": True, "value_dim": 32}),
    (MMA, {"varlen": True, "page_size": 16, "dtype": "fp8", "causal": True, "window": (9, 0)}),
    ({"splits": 4, "pack_gqa": True}, {"mask": "bool", "causal": True}),
    (SIMT, {"mask": "bool", "dtype": "fp32", "head_dim": 5, "causal": True}),
]
DECODING = [({"splits": 8}, {"kvcache": True, **FEATURES}), ({"splits": 128}, {"kvcache": True, "page_size": 48})]
SERVING = [
    ({"splits": 128, "pack_gqa": True, "paged_tma": True}, {"varlen": True, "page_size": 16, "causal": True}),
    ({"splits": 8, "pack_gqa": True}, {"varlen": True, "page_size": 1, "window": (9, 5), "out_dtype": "fp32"}),
    ({**MMA, "splits": 16}, {"kvcache": True, "page_size": 8, "kv_dtype": "fp8", "batch_invariant": True}),
    ({"splits": 16}, {"varlen": True, "causal": True, "batch_invariant": True}),
    ({**MMA, "splits": 256}, {"kvcache": True, "causal": True}),
]
BACKWARD = [
    ({"splits": 4}, {"backward": True, "causal": True}),
    ({"splits": 8}, {"backward": True}),
    ({"splits": 1}, {"backward": True, "varlen": True, "dtype": "bf16", **FEATURES}),
    ({**MMA, "splits": 32}, {"backward": True, "varlen": True, "causal": True}),
    (SIMT, {"backward": True, "mask": "bias", **FEATURES}),
]
TCGEN05 = {"family": "tcgen05", "block_m": 128, "block_n": 128}
BLACKWELL = [
    ({**TCGEN05, "block_m": 256, "cluster": 2}, {}),
    ({**TCGEN05, "splits": 8, "pack_gqa": True, "paged_tma": True}, {"varlen": True, "page_size": 16, "causal": True}),
    ({**TCGEN05, "splits": 4}, {"backward": True, "causal": True}),
]


def draw(library, variant, rng):
    """Mostly sizes that a GPU could hold, and now and then some at the limits."""
    bits = rng.choice((4, 8, 13, 30))

    def size(most=bits):
        return rng.choice((2 ** rng.randint(0, most), rng.randint(1, 2 ** rng.randint(0, most))))

    kv_heads = size(min(bits // 2, 29))
    choices = {
        **{name: size() for name in ("seqlen_q", "seqlen_k", "total_q", "total_k", "capacity", "pages", "table_width")},
        **{name: rng.choice((0, size())) for name in ("max_seqlen_q", "max_seqlen_k")},
        **{name: rng.choice((-1, 0, size(), 2**62)) for name in ("window_left", "window_right")},
        **{name: rng.choice((0.0, 1e-50, -0.3, rng.random(), 2.0**127)) for name in ("scale", "value_scale")},
        **{name: rng.random() < 0.5 for name in ("top_left", "bias_is_fp32", "out_is_fp16", "deterministic")},
        "batch": size(bits // 2 + 1),
        "kv_heads": kv_heads,
        "heads": 2 * kv_heads,
        "softcap": rng.uniform(0.1, 90),
        "sm_margin": rng.choice((0, 0, rng.randint(1, 100))),
    }
    choices["appended"] = rng.randint(0, min(choices["capacity"], choices["table_width"], 3))
    args = library.args()
    for name in choices.keys() & dict(args._fields_).keys():
        setattr(args, name, choices[name])

    for name, array in library.arrays.items():
        if name == "table":
            args.table_stride = size()
        elif name in ("o", "dq", "dk", "dv") or (name in ("k", "v") and variant.spec.kvcache):
            shape, step = (1, *array.shape_for(args))[-4:], 16 * (4 + size(4))
            for axis in rng.sample(range(3), 3):  # what is written may not overlap itself
                sign = rng.choice((1, 1, -1)) if variant.kv_loader == "pointers" else 1
                setattr(getattr(args, stride_field(name)), Strides._fields[axis], sign * step)
                step = step * max(shape[axis], 1) + 16 * rng.randrange(3)
                if (step >= 2**39 and variant.kv_loader == "tma") or step > MAX_STRIDE:
                    return draw(library, variant, rng)
        elif array.strided:
            strides = getattr(args, stride_field(name))
            for axis, _ in strides._fields_:
                step = 16 * (4 + size(20)) * (rng.choice((1, 1, -1)) if variant.kv_loader == "pointers" else 1)
                setattr(
                    strides,
                    axis,
                    step if hasattr(strides, "head") and len(strides._fields_) == 3 else rng.choice((0, size())),
                )
    return with_addresses(library, args) or draw(library, variant, rng)


def python_schedule(library, variant, example, args):
    """What the same call means in Python's terms."""
    given = {name: getattr(args, name) for name, _ in args._fields_}
    shapes = {name: array.shape_for(args) for name, array in library.arrays.items()}

    def strides(name, kind):
        """0 along an axis that is never stepped along."""
        shape = (1, *shapes[name])[-4:] if kind is Strides else shapes[name]
        steps = (getattr(given[stride_field(name)], axis) for axis in kind._fields)
        return kind(*(step if size > 1 and all(shape) else 0 for step, size in zip(steps, shape, strict=False)))

    capacity = given.get("capacity") or given.get("total_k") or 0
    if example.page_size:
        capacity = min(args.table_width * example.page_size, MAX_SIZE)
    problem = dataclasses.replace(
        example,
        **{name: given[name] for name in ("batch", "heads", "kv_heads", "softcap") if name in given},
        seqlen_q=given.get("seqlen_q") or min(args.max_seqlen_q or args.total_q, args.total_q),
        seqlen_k=given.get("seqlen_k") or min(args.max_seqlen_k or capacity, capacity),
        causal="top_left" if given.get("top_left") else example.causal,
    )
    if example.window:  # a window that hides nothing would make it a problem of another class
        sides = args.window_left, given.get("window_right", 0)
        vars(problem)["window"] = tuple(-1 if side >= MAX_SIZE else min(side, MAX_SIZE - 1) for side in sides)
    table_stride = given.get("table_stride", 0) if args.batch > 1 else 0
    call = Call(
        {
            name: TableStride(table_stride) if name == "block_table" else strides(arg.c_name or name, arg.strides)
            for name, arg in example.spec.args.items()
            if arg.strides and example.spec.takes(name)
        },
        scalars={name: given[name] for name in ("bias_is_fp32", "value_scale", "out_is_fp16") if name in given},
        capacity=capacity,
        **{
            name: given[name]
            for name in ("scale", "sm_margin", "total_q", "appended", "pages", "deterministic")
            if name in given
        },
    )
    schedule = variant.schedule(problem, call)
    if call.appended:
        names = "k", "v", "new_k", "new_v"
        views = {name: View(shapes[name], (*strides(name, Strides), 1)) for name in names}
        append = plan_plain_append(views, storage_of(variant.dtypes.kv), capacity, table_stride)
        schedule = dataclasses.replace(schedule, launches=(append, *schedule.launches))
    for launch in schedule.launches:
        launch.pack_scalars()
    return dataclasses.replace(schedule, scratch={**schedule.scratch, **schedule.counters})


def encoded(tensor_map, address, gpu):
    """The stand-in sets bit 85 on Blackwell, and the launcher must clear it for a tensor under 128 KiB."""
    encoding = bytearray(encode_tensor_map(address=address, **tensor_map._asdict()))
    encoding[10] |= (gpu.capability >= 100 and tensor_map.span >= 128 * 1024) << 5
    return bytes(encoding)


def python_launches(schedule, spec, args, recorder):
    offsets = dict(zip(schedule.scratch, schedule.offsets(), strict=False))
    expected = [(args.workspace + offsets[name], bytes(nbytes)) for name, nbytes in schedule.counters.items()]

    def bind(launch):
        def queue(stream, *addresses):
            maps = [encoded(m, a, recorder.context.gpu) for m, a in zip(launch.maps, addresses, strict=False)]
            size = struct.calcsize("Q" * (len(addresses) - len(maps)) + "".join(s.code for s in launch.scalars))
            recorder.layouts[launch.entry] = len(maps), size  # the padding after it holds anything
            if launch.zeroed_bytes:
                expected.append((addresses[-1], bytes(launch.zeroed_bytes)))
            params = launch.pack(*addresses[len(maps) :])[:size]
            expected.append(Seen(launch.entry, launch.blocks, launch.threads, launch.shared_bytes, maps, params))

        return queue

    addresses = [getattr(args, arg.c_name or name, 0) for name, arg in spec.args.items()]
    schedule.bind(bind, list(spec.args))(0, args.workspace, *addresses)
    return expected


@pytest.mark.parametrize(
    "classes", [FORWARD, DECODING, SERVING, BACKWARD], ids=["forward", "decoding", "serving", "backward"]
)
@on_standin(gpu="h100", l2_bytes=3 * 2**20 + 1)
def test_c_and_python_make_the_same_launches(classes, tmp_path):
    assert_same_launches("h100", classes, tmp_path)


@on_standin(gpu="b200")
def test_they_do_on_blackwell_where_small_tensor_maps_are_mended(tmp_path):
    assert_same_launches("b200", BLACKWELL, tmp_path)


def assert_same_launches(gpu, classes, tmp_path):
    recorder, rng = Recorder(), random.Random(0)
    for index, (pins, fields) in enumerate(classes):
        variant, example, library = launcher(tmp_path / str(index), gpu, pins, **fields)
        # The launcher asks the GPU for its figures, and does not keep those of the one that it was exported for.
        recorder.context.gpu = dataclasses.replace(recorder.context.gpu, sms=114)
        variant = dataclasses.replace(variant, gpu=recorder.context.gpu)
        assert library.load() == "OK"
        entries, refused = set(), 0
        for _ in range(CALLS):
            args = draw(library, variant, rng)
            try:
                schedule = python_schedule(library, variant, example, args)
            except ArgumentError:
                assert library.run(args) == library.workspace_bytes(args) == "TOO_LARGE"
                assert recorder.take() == []
                refused += 1
                continue
            expected = python_launches(schedule, example.spec, args, recorder)
            assert library.workspace_bytes(args) == schedule.scratch_bytes, library.error
            recorder.context.dependents.clear()
            args.workspace_bytes = schedule.scratch_bytes
            assert library.run(args) == "OK", library.error
            assert recorder.take() == expected, (variant, fields)
            assert recorder.context.dependents == [launch.entry for launch in schedule.launches if launch.dependent]
            entries |= {launch.entry for launch in schedule.launches}
        text = (tmp_path / str(index) / "attn.c").read_text()
        assert refused < CALLS // 3 and all(
            entry in entries
            for entry in (
                "summarise_mask",
                "schedule_tiles",
                "combine_splits",
                "append_kv",
                "finish_keys",
                "finish_sinks",
            )
            if f'"{entry}"' in text
        )


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("fields", [{}, {"causal": True}, {"window": (9, 5)}, {"varlen": True}], ids=str)
def test_every_family_exports_with_the_fewest_and_the_most_splits(fields, backward):
    problem = Problem(heads=4, kv_heads=2, seqlen_q=64, seqlen_k=512, head_dim=64, backward=backward, **fields)
    for family in families(problem.spec, GPUS["h100"]):
        every = variants(problem, GPUS["h100"], {"family": family, "block_m": 64, "block_n": 64})
        for pick in (min, max):
            variant = pick(every, key=lambda variant: variant.splits)
            assert b"attn_run" in bundle("attn", variant, problem, NO_KERNELS, NO_KERNELS)["attn.c"]


@pytest.mark.slow
def test_any_class_of_any_family_exports_as_clean_c(tmp_path):
    rng, exported = random.Random(0), 0
    choices = {
        "dtype": ("fp16", "bf16", "tf32", "fp32", "fp8"),
        "heads": (1, 7, 128),
        "head_dim": (1, 40, 128, 576),
        "value_dim": (8, 128),
        "causal": (False, True, "top_left"),
        "window": (None, (5, -1), (-1, 7)),
        "softcap": (0, 30),
        "mask": (None, None, "bool", "bias"),
        "page_size": (None, None, 1, 2**30),
        **dict.fromkeys(("alibi", "sinks", "varlen", "kvcache", "backward"), (False, True)),
    }
    while exported < 40:
        gpu = GPUS[rng.choice(("t4", "l40s", "h100", "h100"))]
        try:
            problem = Problem(kv_heads=1, seqlen_q=3, seqlen_k=4096, **{k: rng.choice(v) for k, v in choices.items()})
        except ArgumentError:
            continue
        variant = rng.choice(variants(problem, gpu, {"family": rng.choice(families(problem.spec, gpu)[:2])}))
        for name, data in bundle("attn", variant, problem, NO_KERNELS, NO_KERNELS).items():
            (tmp_path / name).write_bytes(data)
        run("gcc", "-std=c99", "-O2", *STRICT, "-c", "attn.c", "attn_example.c", cwd=tmp_path)
        exported += 1
