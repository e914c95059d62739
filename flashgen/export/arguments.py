"""The numbers that a C caller passes, and the Problem that they describe."""

from dataclasses import replace
from typing import Any, NamedTuple

from flashgen.arithmetic import ceil_div, minimum, named, select
from flashgen.export.program import CProgram
from flashgen.export.symbols import Either, Type
from flashgen.kernels import Variant
from flashgen.problem import MAX_SIZE, AttentionSpec, Problem
from flashgen.scalars import counted
from flashgen.spec.args import MAX_FACTOR, TensorArg
from flashgen.spec.expr.overflow import safe_ranges
from flashgen.spec.features import BLOCK_MASK, OPTIONS
from flashgen.spec.functions import MAX_INDEX

_MAX_SMS, _MAX_L2_BYTES, _MAX_INT64 = 2**16, 2**40, 2**63 - 1


class CField(NamedTuple):
    name: str
    type: Type
    low: float
    high: float
    default: object
    comment: str
    last: bool = False  # whether it follows the arrays, so that programs which mirror the struct keep their offsets


class _RunTimeProblem(Problem):
    """A Problem whose sizes are symbols. It skips the constructor's checks, which need numbers."""

    def __init__(self, example: Problem, **symbols: Any) -> None:
        vars(self).update(vars(example), **symbols)
        object.__setattr__(self, "_spec", example.spec)

    def __str__(self) -> str:
        return "these sizes"


class Arguments:
    """The fields of one class's argument struct, as symbols of a new program. Their defaults are the example's.

    With `filled`, the program runs only when there is a score to compute, so that no size is 0.
    """

    def __init__(self, variant: Variant, example: Problem, filled: bool = False) -> None:
        self.program, self.spec, self._least = CProgram(), variant.spec, int(filled)
        self.fields: list[CField] = []
        sms = self.program.given("kernel->sms", "int64_t", 1, _MAX_SMS)
        l2_bytes = self.program.given("kernel->l2_bytes", "int64_t", 0, _MAX_L2_BYTES)
        self.variant = replace(variant, gpu=replace(variant.gpu, sms=sms, l2_bytes=l2_bytes))
        self.numbers: dict[str, Any] = {}  # the fields of a Call
        self.scalars: dict[str, Any] = {}  # its `scalars`
        self.sizes: dict[str, Any] = {"head_dim": variant.width, "value_dim": variant.value_width}  # of arrays' axes
        self.problem = _RunTimeProblem(example, **self._sizes(example), **self._options(example))
        self._switches(example)
        self._captured_sizes(example)
        self._block_lists(example)
        self.summed = {arg.gradient.name: self._summed_axes(arg) for arg in self.spec.added_gradients if arg.strides}

    def _field(self, name: str, kind: Type, low: float, high: float, default: object, comment: str = "") -> Any:
        self.fields.append(CField(name, kind, low, high, default, comment))
        return self.program.given(f"a->{name}", kind, low, high)

    def _count(self, name: str, default: int, comment: str = "", low: int | None = None) -> Any:
        self.sizes[name] = self._field(name, "int64_t", self._least if low is None else low, MAX_SIZE, default, comment)
        return self.sizes[name]

    def _switch(self, name: str, default: bool, comment: str) -> Any:
        return self._field(name, "bool", False, True, default, comment)

    def _sizes(self, example: Problem) -> dict[str, Any]:
        """Returns the Problem's sizes, and sets `empty`, the condition that there is no score to compute."""
        spec, group = self.spec, self.spec.group
        batch = self._count("batch", example.batch, "sequences" if spec.ragged else "")
        heads = self._count("heads", example.heads, f"{group} for each KV head" if group > 1 else "", low=group)
        kv_heads = self._count("kv_heads", example.kv_heads, "" if group > 1 else "as many as heads", low=1)
        self.program.settle(heads // kv_heads, group)
        if spec.varlen:
            queries = self._count("total_q", example.batch * example.seqlen_q, "the rows of Q")
            self.numbers["total_q"], self.sizes["batch + 1"] = queries, batch + 1
        else:
            queries = self._count("seqlen_q", example.seqlen_q)
        keys = self._keys(example)
        self.empty = (batch == 0) | (queries == 0) | (keys == 0) | (self.numbers.get("pages", 1) == 0)
        if spec.varlen:
            queries = self._bounded("seqlen_q", queries, "the longest sequence, or 0 if unknown")
        if spec.ragged:
            self.numbers["capacity"] = keys
            also = "; without `lengths`, every sequence's length" if spec.kvcache else ""
            keys = self._bounded("seqlen_k", keys, f"the most keys of a sequence, or 0 for all{also}")
        if spec.kvcache:
            self.numbers["appended"] = self._count(
                "appended", 0, "rows of new_k and new_v, which go after `lengths`", 0
            )
        return {"batch": batch, "heads": heads, "kv_heads": kv_heads, "seqlen_q": queries, "seqlen_k": keys}

    def _keys(self, example: Problem) -> Any:
        """Returns the most keys that one sequence can have."""
        if size := self.spec.page_size:
            width, self.sizes["page_size"] = ceil_div(example.seqlen_k, size), size
            self.numbers["pages"] = self._count("pages", example.batch * width, f"of {counted(size, 'row')} each")
            entries = self._count("table_width", width, "entries in a row of `table`")
            return named("capacity", minimum(entries * size, MAX_SIZE))
        if self.spec.kv_layout == "varlen":
            return self._count("total_k", example.batch * example.seqlen_k, "the rows of K and V")
        if self.spec.kv_layout == "cache":
            return self._count("capacity", example.seqlen_k, "the rows of one sequence's cache")
        return self._count("seqlen_k", example.seqlen_k)

    def _bounded(self, name: str, bound: int, comment: str) -> int:
        """Returns the stated maximum, or else the bound. The device has the lengths, so a wrong one only costs time."""
        stated = self._field(f"max_{name}", "int64_t", 0, _MAX_INT64, 0, comment)
        return named(name, select(stated > 0, minimum(stated, bound), bound))

    def _options(self, example: Problem) -> dict[str, Any]:
        options: dict[str, Any] = {}
        self.numbers["scale"] = self._field(
            "scale", "double", -MAX_FACTOR, MAX_FACTOR, example.head_dim**-0.5, "of Q K^T"
        )
        if example.causal:
            top_left = self._switch("top_left", example.causal == "top_left", "the causal mask's alignment")
            options["causal"] = Either(top_left, "top_left", True)
        if example.window:
            left = self._side("left", example.window[0])
            options["window"] = left, 0 if example.causal else self._side("right", example.window[1])
        for name, arg in OPTIONS.items():
            if value := getattr(example, name):
                options[name] = self._field(name, "double", arg.low, arg.high, value, arg.about)
        return options

    def _side(self, side: str, default: int) -> int:
        comment = f"the keys that a query sees to its {side}, or -1 for all"
        given = self._field(f"window_{side}", "int64_t", -1, _MAX_INT64, default, comment)
        return named(f"window_{side}", minimum(given, MAX_SIZE - 1))

    def _switches(self, example: Problem) -> None:
        ranges: dict[str, tuple[int, int]] = {}
        for function in self.spec.functions:
            traced = {name: example.examples.get(name, 0) for name, _ in function.scalars}
            ranges |= safe_ranges(function.expr, traced, MAX_INDEX)
        for arg in self.spec.scalars:
            if arg.type == "bool":
                self.scalars[arg.name] = self._switch(arg.name, bool(arg.default), arg.about)
            elif arg.name not in OPTIONS:
                default = example.examples.get(arg.name, arg.default)
                kind: Type = "int64_t" if arg.type == "int" else "double"
                low, high = ranges.get(arg.name, (arg.low, arg.high))
                self.scalars[arg.name] = self._field(arg.name, kind, low, high, default, arg.about)
        if example.backward:
            self.numbers["deterministic"] = self._switch("deterministic", False, "dQ repeats bit for bit; slower")
        else:
            ignored = self.variant.kv_loader != "tma"
            comment = "ignored: this kernel holds no SM for longer than a tile" if ignored else "SMs to leave free"
            self.numbers["sm_margin"] = self._count("sm_margin", 0, comment, low=0)
            self.fields[-1] = self.fields[-1]._replace(last=ignored or not _had_sm_margin(self.spec))

    def _captured_sizes(self, example: Problem) -> None:
        for name, shape in example.examples.items():
            if name in self.spec.args:
                for dim, size in zip(self.spec.args[name].dims, shape, strict=True):
                    self._count(dim, size, low=1)

    def _block_lists(self, example: Problem) -> None:
        if not self.spec.block_mask:
            return
        block_q, block_kv = (int(arg.default) for arg in BLOCK_MASK.scalars)
        shape = (
            self._count("list_batch", 1, "the batch, or 1 if all sequences share their lists of blocks", low=1),
            self._count("list_heads", 1, "likewise", low=1),
            self._count("list_rows", ceil_div(example.seqlen_q, block_q), "seqlen_q / block_size_q, rounded up"),
            self._count("list_width", ceil_div(example.seqlen_k, block_kv), "the entries of one list", low=0),
        )
        for arg in BLOCK_MASK.tensors:
            self.sizes.update(zip(arg.dims, shape, strict=False))

    def _summed_axes(self, arg: TensorArg) -> list[Any]:
        """Returns, for each axis of a gradient, the switch by which it has one entry that holds the sum."""
        name = f"d{arg.c_name or arg.name}"
        return [self._switch(f"{name}_sums_{axis}", False, "") for axis in arg.strides._fields]

    def check_together(self) -> None:
        """Adds the checks that involve several fields."""
        problem, numbers = self.problem, self.numbers

        def refuse(condition: bool, message: str, *values: object) -> None:
            self.program.refuse(condition, message, *values, status="ARGUMENT")

        message = "heads is {} and kv_heads is {}: this kernel takes {} for each KV head"
        group = self.spec.group
        refuse(problem.heads != problem.kv_heads * group, message, problem.heads, problem.kv_heads, group)
        if "appended" in numbers:
            rows, capacity = numbers["appended"], numbers["capacity"]
            refuse(rows > capacity, "appended is {}, and a sequence's cache holds only {}", rows, capacity)
        if self.spec.block_mask:
            for name in "batch", "heads":
                given, size = self.sizes[f"list_{name}"], self.sizes[name]
                refuse((given != 1) & (given != size), f"list_{name} is {{}}: it must be 1 or {{}}", given, size)
            given, rows = self.sizes["list_rows"], ceil_div(problem.seqlen_q, self.scalars["block_size_q"])
            refuse(given != rows, "list_rows is {}, but the queries need it to be {}", given, rows)
        problem.check_size()


def _had_sm_margin(spec: AttentionSpec) -> bool:
    """Returns whether version 0.1 had a kernel of this class that acts on `sm_margin`, and so had the field."""
    served_fp8 = not (spec.varlen or spec.mask) and spec.value_dim <= 128
    return not (spec.kvcache or spec.page_size) and spec.value_dim <= 256 and (spec.dtype != "fp8" or served_fp8)
