"""A backward call with any options, run straight from its schedule, beside float64 written without the graph.

The user's functions are called on NumPy arrays of indices, and their derivatives are central differences.
"""

import dataclasses
import functools

import numpy as np

from flashgen import Problem
from flashgen.checking.correctness import on_device
from flashgen.checking.layout import Guarded
from flashgen.devices.emulated import EmulatedDevice
from flashgen.gpus import GPUS
from flashgen.kernels import Call, variants
from flashgen.kernels.call import kernel_strides
from flashgen.spec.dropout import keep_mask, keep_scale
from flashgen.spec.tracer import trace
from tests.kernels import targets

KERNELS = {
    "tcgen05": ("b200", {"stages": 2, "bulk_add": True, "l2_hints": False}),
    "tcgen05-serial": ("b300", {"stages": 3, "overlap": False, "bulk_add": False, "l2_hints": False}),
    "wgmma": ("h100", {"block_m": 64, "block_n": 128, "stages": 2, "bulk_add": True, "l2_hints": False}),
    "wgmma-slices": ("h100", {"block_m": 64, "block_n": 64, "stages": 1, "bulk_add": False, "l2_hints": False}),
    "wgmma-80": ("h100", {"block_m": 64, "block_n": 80, "stages": 2, "bulk_add": False, "l2_hints": False}),
    "mma": ("a100", {"block_m": 32, "block_n": 32, "warps": 2, "slices": 1, "stages": 2}),
    "mma-repeats": ("t4", {"block_m": 16, "block_n": 32, "warps": 2, "slices": 2, "stages": 1}),
    "simt": ("a100", {"block_m": 16, "block_n": 32, "warps": 4}),
}
STEP, SEED = 2.0**-16, 2**40 + 7
build = functools.lru_cache(maxsize=None)(targets.build)


@dataclasses.dataclass
class Scene:
    """`lengths` has each sequence's queries and keys. `score_mod` is made from the arrays in `tables`."""

    kernel: str
    lengths: tuple = ((70, 140),)
    heads: tuple = (2, 1)
    dims: tuple = (16, 16)
    options: dict = dataclasses.field(default_factory=dict)
    mask: np.ndarray | None = None
    dmask_shape: tuple | None = None
    slopes: np.ndarray | None = None
    score_mod: object = None
    tables: tuple = ()
    mask_mod: object = None
    blocks: np.ndarray | None = None  # 0, 1 or 2 for an empty, a partial or a full block
    block_size: tuple = (24, 40)
    splits: int = 1
    deterministic: bool = False
    gpu: str = ""
    pins: dict | None = None

    def __post_init__(self):
        random, (heads, kv_heads), (d, dv) = np.random.default_rng(0), self.heads, self.dims
        if self.kernel == "wgmma-80":
            d, dv = self.dims = max(d, 136), dv
        self.rows, self.keys = np.transpose(self.lengths)
        shapes = {"q": (heads, d), "k": (kv_heads, d), "v": (kv_heads, dv), "dout": (heads, dv)}
        self.inputs = {
            name: random.normal(size=(sum(self.keys if name in "kv" else self.rows), *shape)).astype(np.float16)
            for name, shape in shapes.items()
        }
        self.captured, functions = {}, {}
        for kind, function in ("score", self.score_mod and self.score_mod(*self.tables)), ("mask", self.mask_mod):
            if function:
                graph, values = trace(function, kind)
                learned = [name for name, value in values.items() if any(value is table for table in self.tables)]
                functions[f"{kind}_mod"] = graph.with_gradients(learned)
                self.captured |= values
        self.problem = Problem(
            batch=len(self.lengths),
            heads=heads,
            kv_heads=kv_heads,
            seqlen_q=int(max(self.rows)),
            seqlen_k=int(max(self.keys)),
            head_dim=d,
            value_dim=dv,
            backward=True,
            mask=None if self.mask is None else "bool" if self.mask.dtype == bool else "bias",
            bias_grad=self.dmask_shape is not None,
            alibi=self.slopes is not None,
            block_mask=self.blocks is not None,
            **functions,
            **self.options,
        )
        gpu, pins = KERNELS[self.kernel]
        pins = {"family": self.kernel.partition("-")[0], **(pins if self.pins is None else self.pins)}
        self.variant = variants(self.problem, GPUS[self.gpu or gpu], pins)[0]
        self.given, self.expected = self._float64()

    def _logits(self, scores, b, h, tables, slope):
        problem, (rows, keys) = self.problem, scores.shape
        q_idx, kv_idx = np.arange(rows)[:, None], np.arange(keys)[None]
        if problem.softcap:
            scores = problem.softcap * np.tanh(scores / problem.softcap)
        scores = scores - slope * abs(q_idx + keys - rows - kv_idx)
        if not self.score_mod:
            return scores
        with np.errstate(all="ignore"):
            return self.score_mod(*tables)(scores, b, h, q_idx + (keys - rows) * problem.varlen, kv_idx)

    def _visible(self, b, h, rows, keys):
        q_idx, kv_idx = np.arange(rows)[:, None], np.arange(keys)[None]
        (left, right), distance = self.problem.reach, kv_idx - (q_idx + keys - rows)
        kept = self.mask_mod(b, h, q_idx + (keys - rows) * self.problem.varlen, kv_idx) if self.mask_mod else True
        if self.blocks is not None:
            listed = self.blocks[b, h, q_idx // self.block_size[0], kv_idx // self.block_size[1]]
            kept = (listed == 2) | ((listed == 1) & kept)
        return kept & (distance >= -left) & (distance <= right)

    def _float64(self):
        """Returns O and the LSE, and each gradient with the sum of its terms' sizes."""
        problem, scale, group = self.problem, self.dims[0] ** -0.5, self.heads[0] // self.heads[1]
        tables = [table.astype(np.float64) for table in self.tables]
        shapes = {f"d{name}": self.inputs[name].shape for name in "qkv"}
        shapes |= {"dmask": self.dmask_shape} if problem.bias_grad else {}
        shapes |= {"dalibi_slopes": self.slopes.shape} if problem.alibi_grad else {}
        names = [f"d{name}" for table in self.tables for name, value in self.captured.items() if value is table]
        shapes |= {name: table.shape for name, table in zip(names, tables, strict=True)}
        sums = {name: np.zeros((*shape, 2)) for name, shape in shapes.items()}
        out, lse = np.zeros_like(self.inputs["dout"]), np.zeros((problem.heads, sum(self.rows)), np.float32)
        for b, h in np.ndindex(problem.batch, problem.heads):
            rows, keys = (slice(sum(lengths[:b]), sum(lengths[: b + 1])) for lengths in (self.rows, self.keys))
            q, dout = (self.inputs[name][rows, h].astype(np.float64) for name in ("q", "dout"))
            k, v = (self.inputs[name][keys, h // group].astype(np.float64) for name in "kv")
            scores, slope = scale * q @ k.T, 0.0 if self.slopes is None else float(self.slopes[b % len(self.slopes), h])
            logits, visible = self._logits(scores, b, h, tables, slope), self._visible(b, h, *scores.shape)
            if self.mask is not None:
                mask = np.broadcast_to(self.mask, (problem.batch, problem.heads, *scores.shape))[b, h]
                logits, visible = (logits, visible & mask) if mask.dtype == bool else (logits + mask, visible)
            logits = np.where(visible, logits, -np.inf)
            top = np.nan_to_num(logits.max(axis=1, keepdims=True, initial=-np.inf), neginf=0)
            total = np.exp(logits - top).sum(axis=1, keepdims=True)
            p, z = np.exp(logits - top) / np.maximum(total, 1), 1.0
            if problem.dropout:
                z = keep_scale(problem.dropout) * keep_mask(SEED, problem.dropout, b, h, *np.indices(p.shape))
            out[rows, h] = (p * z) @ v
            lse[h, rows] = np.where(total > 0, top + np.log(np.maximum(total, 1)), -np.inf)[:, 0]
            products = dout * out[rows, h]
            dlogits = p * (z * (dout @ v.T) - products.sum(axis=1, keepdims=True))
            size = p * (z * (abs(dout) @ abs(v).T) + abs(products).sum(axis=1, keepdims=True)) / self.dims[1] ** 0.5

            def terms(moved, b=b, h=h, p=p, dlogits=dlogits, size=size):
                with np.errstate(all="ignore"):
                    change = self._logits(*moved(STEP)) - self._logits(*moved(-STEP))
                derivative = np.where(p > 0, change / (2 * STEP), 0)
                return np.stack([dlogits * derivative, size * abs(derivative)], axis=-1)

            def gemm(left, right):
                return np.stack([left[..., 0] @ right, left[..., 1] @ abs(right)], axis=-1)

            ds = terms(lambda step: (scores + step, b, h, tables, slope))  # noqa: B023
            sums["dq"][rows, h] = scale * gemm(ds, k)
            sums["dk"][keys, h // group] += scale * gemm(ds.swapaxes(0, 1), q)
            sums["dv"][keys, h // group] += gemm(np.stack([(p * z).T] * 2, axis=-1), dout)
            if problem.bias_grad:
                at = [index % n for index, n in zip((b, h, *np.indices(p.shape)), self.dmask_shape, strict=True)]
                np.add.at(sums["dmask"], tuple(at), np.stack([dlogits, size], axis=-1))
            if problem.alibi_grad:
                by_slope = terms(lambda step: (scores, b, h, tables, slope + step))  # noqa: B023
                sums["dalibi_slopes"][b % len(self.slopes), h] += by_slope.sum(axis=(0, 1))
            for name, table in zip(names, tables, strict=True):
                for at in np.ndindex(table.shape):
                    unit = np.zeros_like(table)
                    unit[at] = 1
                    moved = lambda step: (scores, b, h, [t + step * unit if t is table else t for t in tables], slope)  # noqa: B023, E731
                    sums[name][at] += terms(moved).sum(axis=(0, 1))
        if not problem.varlen:
            lse = lse.reshape(problem.heads, problem.batch, -1).swapaxes(0, 1)
        return {"out": out, "lse": lse}, sums

    def _arrays(self):
        problem, spec = self.problem, self.problem.spec
        arrays = self.inputs | self.given | {name: x for name, x in self.captured.items() if name in spec.args}
        arrays |= {"mask": self.mask, "alibi_slopes": self.slopes, "seed": np.array([SEED])}
        for name, lengths in ("cu_seqlens_q", self.rows), ("cu_seqlens_k", self.keys):
            arrays[name] = np.cumsum([0, *lengths], dtype=np.int32)
        for prefix, kind in (("kv", 1), ("full_kv", 2)) if problem.block_mask else ():
            arrays[f"{prefix}_num_blocks"] = (self.blocks == kind).sum(axis=-1, dtype=np.int32)
            arrays[f"{prefix}_indices"] = np.argsort(self.blocks != kind, axis=-1, kind="stable").astype(np.int32)
        for name, sums in self.expected.items():
            arrays[name] = np.full(sums.shape[:-1], np.nan, np.float16 if spec.args[name].is_operand else np.float32)
        arrays = {name: np.array(x, order="C") for name, x in arrays.items() if name in spec.args}
        dense = {name: x for name, x in arrays.items() if spec.args[name].is_operand and not problem.varlen}
        return arrays | {name: x.reshape(problem.batch, -1, *x.shape[1:]) for name, x in dense.items()}

    def run(self, order=None, **replaced):
        """Returns the gradients by name. `order` seeds the order in which blocks and warps run."""
        spec, arrays = self.problem.spec, self._arrays() | replaced
        strides = {
            name: [step // x.itemsize * (n > 1) for n, step in zip(x.shape, x.strides, strict=True)]
            for name, x in arrays.items()
        }
        scalars = {name: x for name, x in self.captured.items() if name not in spec.args}
        scalars |= {"bias_is_fp32": self.mask is not None and self.mask.dtype == np.float32}
        scalars |= dict(zip(("block_size_q", "block_size_kv"), self.block_size, strict=True))
        call = Call(
            kernel_strides(spec, strides),
            deterministic=self.deterministic,
            scalars=scalars,
            shapes={name: x.shape for name, x in arrays.items() if spec.args[name].sized},
            total_q=int(sum(self.rows)),
            capacity=int(sum(self.keys)),
        )
        device, binary = EmulatedDevice("emu", self.variant.gpu), build(self.variant)
        device.seed = order
        split = dataclasses.replace(self.variant, splits=self.splits if self.variant.tensor_cores else 1)
        schedule = split.schedule(self.problem, call)
        buffers = {name: Guarded.holding(x.reshape(-1)) for name, x in arrays.items()}
        buffers = {"scratch": Guarded.blank(schedule.scratch_bytes, np.uint8), **buffers}
        run = schedule.bind(lambda launch: device.bind(binary, launch), list(arrays))
        with on_device(device, buffers) as addresses:
            run(0, *addresses)
        buffers["scratch"].take_values("scratch")
        return {name: buffers[name].take_values(name).reshape(x.shape[:-1]) for name, x in self.expected.items()}

    def check(self, order=None, **replaced):
        """dS and the result are each rounded to fp16 for dQ, dK and dV. The other gradients stay in fp32."""
        found = self.run(order, **replaced)
        for name, sums in self.expected.items():
            exact, size = np.moveaxis(sums, -1, 0)
            relative, least = (2.0**-9, 2.0**-19) if name in ("dq", "dk", "dv") else (2.0**-15, 2.0**-60)
            wrong = ~(abs(found[name] - exact) <= relative * np.maximum(size, abs(exact)) + least * (size > 0))
            assert not wrong.any(), (name, np.argwhere(wrong)[0], found[name][wrong][:4], exact[wrong][:4], wrong.sum())
            assert exact.any() or self.problem.dropout == 1, name
        return found
