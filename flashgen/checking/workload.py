"""A problem at its full size on the device: for timing, and for checks that small cases cannot make."""

import contextlib
import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from flashgen.arithmetic import ceil_div, round_up
from flashgen.checking.backward.samples import GradientSamples
from flashgen.checking.compact import BenchmarkInputs, sampled
from flashgen.checking.edits import ReferencedBinary
from flashgen.checking.forward_cases import problem_of, tile_tokens
from flashgen.checking.layout import POISON
from flashgen.checking.reference import Arithmetic, Expected, Head, expected, rounded
from flashgen.compiler import Binary, compile_source
from flashgen.devices import Device, Launcher
from flashgen.errors import DeviceError, KernelError
from flashgen.kernels import Variant, variants
from flashgen.problem import Problem

POOL_ROWS = 4099  # a prime, so that no tile or head lines up with the repetition
DOWNLOAD_BYTES = 2**26
KEY_TILES_PER_HEAD = 5


class DeviceArrays:
    """Holds `copies` copies of a problem's arrays. The inputs repeat a pool of rows, which is all that the host keeps.

    Each of `calls` has the addresses of one copy, in the order of `compact.arrays`. For a backward pass, O and the LSE
    hold the results of the forward one.
    """

    def __init__(self, device: Device, compact: BenchmarkInputs, copies: int = 1) -> None:
        self._device, self.compact = device, compact
        problem, random = compact.problem, np.random.default_rng(0)
        self._pools: dict[str, NDArray[Any]] = {}
        self._dims = {"q": problem.head_dim, "k": problem.head_dim, "v": problem.value_dim}
        self._dims |= {"dout": problem.value_dim} if problem.backward else {}
        for name, dim in self._dims.items():
            pool = np.zeros((POOL_ROWS, compact.arrays[name].shape[-1]))
            pool[:, :dim] = random.standard_normal((POOL_ROWS, dim))
            self._pools[name] = (
                self._pools["k"] if compact.is_view(name) else rounded(pool, problem.spec.args[name].dtype)
            )
        self._samples: dict[tuple[Arithmetic, bool], GradientSamples] = {}
        self._allocations: list[int] = []
        self._scratch = (0, 0)  # its address and size
        self._counters: list[tuple[str, int, int]] = []  # the last launcher's: each name, address and size
        self.calls: list[list[int]] = [[] for _ in range(copies)]
        try:
            for name, array in compact.arrays.items():
                step = self._copy_stride(name)
                at = self.address("k") if compact.is_view(name) else self._allocate(step * copies)
                for i, call in enumerate(self.calls):
                    call.append(at + i * step)
                if (values := (self._pools | compact.small).get(name)) is not None:
                    device.upload(at, values.ravel().view(np.uint8)[: array.nbytes])
                    self._repeat(at, values.nbytes, array.nbytes)
                    self._repeat(at, step, step * copies)
            if problem.backward:
                self._run_forward()
        except BaseException:
            self.close()
            raise

    def address(self, name: str) -> int:
        """Returns the address of an array's first copy."""
        return self.calls[0][list(self.compact.arrays).index(name)]

    def bind(self, variant: Variant, binary: Binary, deterministic: bool = False) -> Launcher:
        """Returns a launcher that takes a stream and the addresses in one of `calls`."""
        problem = self.compact.problem if variant.spec.backward else _forward_of(self.compact.problem)
        schedule = variant.schedule(problem, replace(self.compact.call, deterministic=deterministic))
        run = schedule.bind(
            lambda launch: self._device.bind(binary, launch), [*schedule.counters, *self.compact.arrays]
        )
        # With counters of its own, a candidate that fails cannot spoil the device's, or another candidate's.
        self._counters = [(name, self._allocate(nbytes), nbytes) for name, nbytes in schedule.counters.items()]
        for _, at, nbytes in self._counters:
            self._device.fill(at, np.uint8(0), nbytes)
        if schedule.scratch_bytes > self._scratch[1]:  # candidates run one at a time, so they share it
            self._scratch = self._allocate(2 * schedule.scratch_bytes), 2 * schedule.scratch_bytes
        own = self._scratch[0], *(at for _, at, _ in self._counters)
        return lambda stream, *addresses: run(stream, *own, *addresses)

    def run_fresh(self, launcher: Launcher) -> None:
        """Launches once on poisoned outputs and scratch, so that earlier results cannot hide a missing write."""
        for at, size in *self._spans(self.compact.outputs), self._scratch:
            if size:
                self._device.fill(at, np.uint8(POISON), size)
        launcher(0, *self.calls[0])
        self._device.synchronize()
        for counters in self._counters:
            self._device.require_zero(*counters)

    def pooled(self, name: str, places: NDArray[Any]) -> NDArray[Any]:
        """Returns some rows of Q, K, V or dO."""
        return np.asarray(self._pools[name][places % POOL_ROWS, : self._dims[name]])

    def head(self, batch: int, head: int, rows: NDArray[Any], keys: NDArray[Any] | None = None) -> Head:
        """Returns the reference's inputs for some rows of one head, with all the keys or with the given ones."""
        compact, problem = self.compact, self.compact.problem
        kv_head = head // problem.spec.group
        places = compact.key_rows(batch, kv_head, keys)
        q = self.pooled("q", compact.query_rows(batch, head, rows))
        plain = Head(q, self.pooled("k", places), self.pooled("v", places), rows, problem.seqlen_q, compact.scale)
        return compact.with_features(plain._replace(keys=keys), batch, head)

    def expected(self, batch: int, head: int, rows: NDArray[Any], variant: Variant | None = None) -> Expected:
        """Returns the exact O and LSE of some rows of a head, with the tolerance of the variant, or of any kernel."""
        problem = self.compact.problem
        return expected(problem, self.head(batch, head, rows), Arithmetic.of(problem.dtype, variant))

    def read(self, name: str, first: int, count: int) -> NDArray[Any]:
        """Downloads adjacent elements of an array's first copy."""
        values = np.empty(count, self.compact.arrays[name].dtype)
        self._device.download(self.address(name) + first * values.itemsize, values.view(np.uint8))
        return values

    def gather(self, name: str, at: int, places: NDArray[Any]) -> NDArray[Any]:
        """Downloads some rows from address `at`, which holds an array with the named one's layout."""
        shape, dtype = self.compact.arrays[name]
        values = np.empty((len(places), 1 if name == "lse" or len(shape) == 1 else shape[-1]), dtype)
        for place, into in zip(places, values, strict=True):
            self._device.download(at + int(place) * into.nbytes, into.view(np.uint8))
        return values

    def output_rows(self, at: int, batch: int, head: int, rows: NDArray[Any]) -> NDArray[Any]:
        """Downloads some rows of one head from address `at`, which holds an array with O's layout."""
        return self.gather("out", at, self.compact.query_rows(batch, head, rows))[:, : self.compact.problem.value_dim]

    def gradient_error(self, addresses: Mapping[str, int], variant: Variant | None = None) -> float:
        """Returns the worst ratio of error to tolerance in sampled rows of the gradients at these addresses. With no
        variant they may be any library's, computed from its own O and LSE."""
        key = Arithmetic.of(self.compact.problem.dtype, variant), variant is None
        if key not in self._samples:
            self._samples[key] = GradientSamples(self, *key)
        return self._samples[key].error_ratio(addresses)

    def check_samples(self, variant: Variant) -> float:
        """Returns the worst ratio of error to tolerance over some rows of the first and the last head."""
        problem = self.compact.problem
        if problem.backward:
            worst = self.gradient_error({name: self.address(name) for name in self.compact.outputs}, variant)
        else:
            worst = self._forward_error(variant)
        if worst > 1:
            raise KernelError(f"wrong result: a sampled row's error is {worst:.3g} times the tolerance, at {problem}")
        return worst

    def digest(self, names: Sequence[str] = ()) -> bytes:
        """Returns a hash of every bit of these arrays, or of all the outputs."""
        digest = hashlib.sha256()
        for at, size in self._spans(names or self.compact.outputs):
            for start in range(0, size, DOWNLOAD_BYTES):
                piece = np.empty(min(DOWNLOAD_BYTES, size - start), np.uint8)
                self._device.download(at + start, piece)
                digest.update(piece.data)
        return digest.digest()

    def close(self) -> None:
        # A crash fails every later call, and the first error is the one to report.
        with contextlib.suppress(KernelError):
            while self._allocations:
                self._device.free(self._allocations.pop())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _allocate(self, nbytes: int) -> int:
        self._allocations.append(self._device.allocate(nbytes))
        return self._allocations[-1]

    def _copy_stride(self, name: str) -> int:
        """Returns the bytes between copies of an array. Each is aligned like a fresh allocation."""
        return round_up(self.compact.arrays[name].nbytes, 256)

    def _spans(self, names: Sequence[str]) -> list[tuple[int, int]]:
        """Returns the address and size of each array's first copy."""
        return [(self.address(name), self.compact.arrays[name].nbytes) for name in names]

    def _run_forward(self) -> None:
        """Fills O and the LSE with the `simt` family, which takes rows of any width and uses no tensor cores."""
        forward = variants(_forward_of(self.compact.problem), self._device.gpu, {"family": "simt"})[0]
        self._device.fill(self.address("out"), np.uint8(0), self.compact.arrays["out"].nbytes)
        self.bind(forward, _compiled(forward.source, forward.target))(0, *self.calls[0])
        for name in "out", "lse":
            self._repeat(self.address(name), self._copy_stride(name), self._copy_stride(name) * len(self.calls))
        if self._forward_error(forward) > 1:
            raise DeviceError("the forward kernel that makes O for the backward pass is wrong: run `flashgen doctor`")

    def _forward_error(self, variant: Variant) -> float:
        problem, worst = self.compact.problem, 0.0
        rows = sampled(problem.seqlen_q)
        for b, h in {(0, 0), (problem.batch - 1, problem.heads - 1)}:
            out = self.output_rows(self.address("out"), b, h, rows)
            lse = self.gather("lse", self.address("lse"), self.compact.lse_places(b, h, rows))
            worst = max(worst, float(self.expected(b, h, rows, variant).error_ratios(out, lse[:, 0]).max()))
        return worst

    def _repeat(self, at: int, filled: int, size: int) -> None:
        while filled < size:
            self._device.copy(at + filled, at, min(filled, size - filled))
            filled *= 2


_compiled = functools.cache(compile_source)


def _forward_of(problem: Problem) -> Problem:
    return replace(problem, backward=False, bias_grad=False, alibi_grad=False)


def oversubscribed_problem(variant: Variant) -> Problem:
    """Returns a problem with more blocks than the GPU holds at once, which exposes races and stale shared memory."""
    blocks, steps = variant.gpu.sms * (variant.blocks_per_sm + 1), variant.stages + 1
    m, n = variant.block_m, variant.block_n
    if variant.spec.backward:  # several blocks add to each tile of dQ
        batch, keys = ceil_div(blocks, KEY_TILES_PER_HEAD), KEY_TILES_PER_HEAD * n
        return problem_of(variant.spec, batch=batch, seqlen_q=steps * m + keys, seqlen_k=keys)
    heads, tokens = variant.packed_heads, tile_tokens(variant)
    return problem_of(variant.spec, batch=blocks, heads=heads, seqlen_q=tokens, seqlen_k=steps * n + m)


def check_at_size(device: Device, variant: Variant, binary: Binary, problem: Problem, repeats: int) -> float:
    """Compares sampled rows with float64, and requires the same bits on every repeat, which a race seldom gives.

    A backward kernel runs with and without `deterministic`, and its dQ and added gradients have to repeat only with
    it. An edit with its own reference has only to repeat.
    """
    worst = 0.0
    with DeviceArrays(device, BenchmarkInputs(problem, (variant.width, variant.value_width))) as workload:
        for deterministic in (False, True) if problem.backward else (True,):
            if deterministic and problem.backward and not workload.compact.can_be_deterministic:
                continue
            unordered = () if deterministic else ("dq", *(arg.gradient.name for arg in problem.spec.added_gradients))
            repeatable = [name for name in workload.compact.outputs if name not in unordered]
            launcher, digests = workload.bind(variant, binary, deterministic), set[bytes]()
            for _ in range(repeats + 1):
                workload.run_fresh(launcher)
                if (not digests or not deterministic) and not isinstance(binary, ReferencedBinary):
                    worst = max(worst, workload.check_samples(variant))
                digests.add(workload.digest(repeatable))
                if len(digests) > 1:
                    raise KernelError(f"the same inputs gave different bits on a repeat, at {problem}")
    return worst
