"""A class of problems: what is compiled into its kernels, the arguments that they take, and its name."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from flashgen.spec import args
from flashgen.spec.args import KvLayout, QLayout, ScalarArg, Strides, TensorArg
from flashgen.spec.dtypes import DTYPES, Dtypes
from flashgen.spec.features import (
    DESCALE,
    FEATURES,
    FUNCTION_FIELDS,
    Feature,
    features_of,
    with_gradients,
)

if TYPE_CHECKING:
    from flashgen.spec.functions import UserFunction

TYPICAL_WINDOW = 1023, 0
SWITCHES = "backward", "shared_kv", "batch_invariant"  # fields of a class that a Problem has too
_DIGEST = re.compile(r"-(score|mask)([0-9a-f]{6,64})\b")
_NAME = re.compile(
    rf"({'|'.join(DTYPES)})-d(\d{{1,9}})(?:v(\d{{1,9}}))?-(causal|full)(?:-g(\d{{1,9}}))?(-window)?"
    rf"((?:-(?:{'|'.join(FEATURES)}))*)(-varlen)?(-kvcache)?(?:-page(\d{{1,9}}))?"
    r"(?:-kv(fp8))?(?:-out(fp32))?(-sharedkv)?(-invariant)?(-backward)?"
)


class _Fields(NamedTuple):
    dtypes: Dtypes
    head_dim: int
    value_dim: int
    group: int  # query heads for each KV head
    q_layout: QLayout
    kv_layout: KvLayout
    page_size: int | None
    causal: bool
    window: bool
    tags: tuple[str, ...]  # of its features, in the order of FEATURES
    backward: bool
    shared_kv: bool = False  # whether V is the first columns of K, so that a kernel may read K alone
    batch_invariant: bool = False
    score_mod: "UserFunction | None" = None
    mask_mod: "UserFunction | None" = None


def layouts(varlen: bool, kvcache: bool, page_size: int | None) -> tuple[QLayout, KvLayout]:
    """Returns the layouts of Q and of K and V that these fields of a Problem stand for."""
    rows: QLayout = "varlen" if varlen else "dense"
    return rows, "paged" if page_size else "cache" if kvcache else rows


def digests_in(name: str) -> dict[str, str]:
    """Returns the digest of each function that a class's name has, by its field."""
    return {f"{kind}_mod": digest for kind, digest in _DIGEST.findall(name)}


class AttentionSpec(_Fields):
    """The problems that one kernel serves. Both causal alignments are one class, and so are all values of the window
    and of a feature's option.

    Each feature's field is also an attribute, which says whether the feature is on.
    """

    def __getattr__(self, name: str) -> bool:
        if not any(feature.field == name for feature in FEATURES.values()):
            raise AttributeError(name)
        return vars(self).setdefault(name, any(feature.field == name for feature in self.features))  # type: ignore[no-any-return]

    def __getstate__(self) -> None:
        """Leaves the cached properties out of a pickle."""

    @cached_property
    def features(self) -> tuple[Feature, ...]:
        return (*features_of(self.tags, self.functions), *[DESCALE] * (self.dtypes.kv == "fp8"))

    @cached_property
    def functions(self) -> tuple["UserFunction", ...]:
        return tuple(function for function in (self.score_mod, self.mask_mod) if function is not None)

    @cached_property
    def mask(self) -> str | None:
        """The kind of mask, "bool" or "bias", if there is one."""
        return next((feature.tag for feature in self.features if feature.field == "mask"), None)

    @cached_property
    def dtype(self) -> str:
        return self.dtypes.q

    @cached_property
    def varlen(self) -> bool:
        return self.q_layout == "varlen"

    @cached_property
    def kvcache(self) -> bool:
        """Whether `attention_with_kvcache` serves the class."""
        return self.kv_layout == "cache" or (self.kv_layout == "paged" and self.q_layout == "dense")

    @cached_property
    def ragged(self) -> bool:
        """Whether each sequence has lengths of its own, which only the device knows."""
        return self.q_layout != "dense" or self.kv_layout != "dense"

    # The arguments

    @cached_property
    def args(self) -> dict[str, TensorArg]:
        """Every array of a call, by name, in the order of the exported C struct."""
        found = [*self._operands()]
        for arg in self.feature_args:
            found += [arg, arg.gradient] if self.backward and (arg.grad_kernel or arg.added_grad) else [arg]
        return {arg.name: arg for arg in (*found, *self.index_args)}

    @cached_property
    def keywords(self) -> dict[str, TensorArg]:
        """The same arrays, by their names in the public function that serves the class."""
        return {(self.kvcache and arg.keyword) or name: arg for name, arg in self.args.items()}

    def takes(self, name: str) -> bool:
        """Returns whether a call may give this array. A kernel for a 16-bit Q has a `q_descale` that stays null."""
        return name in self.args and (name != "q_descale" or self.dtype == "fp8")

    @cached_property
    def feature_args(self) -> tuple[TensorArg, ...]:
        """The features' input arrays. The mask is first, because released structs have it there."""
        return tuple(sorted(with_gradients(self.features), key=lambda arg: arg.name != "mask"))

    @cached_property
    def index_args(self) -> tuple[TensorArg, ...]:
        """The arrays that say where each sequence's rows are."""
        paged = self.kv_layout == "paged"
        used = self.varlen, self.kv_layout == "varlen" or (self.varlen and paged), self.ragged, paged
        return tuple(arg for arg, is_used in zip(args.INDEX_ARGS, used, strict=True) if is_used)

    @cached_property
    def summed_gradients(self) -> tuple[TensorArg, ...]:
        """The features' arrays whose gradient a backward pass finds from partial sums, in one more kernel."""
        return tuple(arg for arg in self.feature_args if arg.grad_kernel)

    @cached_property
    def added_gradients(self) -> tuple[TensorArg, ...]:
        """The features' arrays whose gradient is wanted, and is added up from the gradients of the scores."""
        return tuple(arg for arg in self.feature_args if arg.added_grad)

    @cached_property
    def outputs(self) -> tuple[str, ...]:
        return tuple(name for name, arg in self.args.items() if arg.written)

    @cached_property
    def scalars(self) -> tuple[ScalarArg, ...]:
        """The features' numbers, and the switch of the output's dtype."""
        every = [arg for feature in self.features for arg in (feature.option, *feature.scalars)]
        every += [args.OUT_IS_FP16] * (len(self.dtypes.outputs) > 1)
        return tuple(arg for arg in every if arg and self.dtype in (arg.only_for or DTYPES))

    def _operands(self) -> Iterator[TensorArg]:
        rows, keys, forward = args.Q_ROWS[self.q_layout], args.KV_ROWS[self.kv_layout], not self.backward
        q = TensorArg("q", (*rows, "heads", "head_dim"), self.dtypes.q, strides=Strides)
        k = TensorArg("k", (*keys, "kv_heads", "head_dim"), self.dtypes.kv, strides=Strides, keyword="k_cache")
        v = TensorArg("v", (*keys, "kv_heads", "value_dim"), self.dtypes.kv, strides=Strides, keyword="v_cache")
        out = TensorArg("out", (*rows, "heads", "value_dim"), self.dtypes.out, "", Strides, forward, c_name="o")
        lse = TensorArg("lse", (*rows[:-1], "heads", rows[-1]), "fp32", written=forward, optional=forward)
        yield from (q, k, v)
        for cache in (k, v) if self.kvcache else ():
            dims = "batch", "appended", *cache.dims[-2:]
            yield replace(cache, name=f"new_{cache.name}", dims=dims, keyword=cache.name)
        yield from (out, lse)
        if self.backward:
            yield replace(out.gradient, written=False)
            yield replace(lse.gradient, written=False, optional=True, about="the LSE's gradient")
            yield from (q.gradient, k.gradient, v.gradient)

    # The name

    def __str__(self) -> str:
        return self._name

    @cached_property
    def _name(self) -> str:
        words = (
            self.dtype,
            f"d{self.head_dim}" + (f"v{self.value_dim}" if self.value_dim != self.head_dim else ""),
            "causal" if self.causal else "full",
            f"g{self.group}",
            "window" * self.window,
            *(feature.tag for feature in self.features),
            "varlen" * self.varlen,
            "kvcache" * self.kvcache,
            f"page{self.page_size}" if self.page_size else "",
            *(name.removesuffix("_dtype") + dtype for name, dtype in self.dtypes.overrides.items() if dtype),
            "sharedkv" * self.shared_kv,
            "invariant" * self.batch_invariant,
            "backward" * self.backward,
        )
        return "-".join(filter(None, words))

    @classmethod
    def parse(cls, name: str) -> "AttentionSpec":
        """Returns the class of this name, or raises ValueError. A name may leave out a group of 1. It has only the
        digests of any functions, so the result lacks those."""
        if not (match := _NAME.fullmatch(_DIGEST.sub("", name))):
            raise ValueError(f"{name} names no class of problems")
        dtype, head_dim, value_dim, causal, group, window, tags, varlen, kvcache, page, *rest = match.groups()
        kv_dtype, out_dtype, shared_kv, batch_invariant, backward = rest
        page_size = int(page) if page else None
        sizes = int(head_dim), int(value_dim or head_dim), int(group or 1)
        features = tuple(tag for tag in FEATURES if tag in tags.split("-"))
        layout = layouts(bool(varlen), bool(kvcache), page_size)
        dtypes, masks = Dtypes.of(dtype, kv_dtype, out_dtype), (causal == "causal", bool(window))
        switches = bool(backward), bool(shared_kv), bool(batch_invariant)
        return cls(dtypes, *sizes, *layout, page_size, *masks, features, *switches)

    def problem_fields(self) -> dict[str, Any]:
        """Returns the fields of a Problem of this class, without the batch, the head counts and the lengths. The
        window and the features' options have typical values."""
        names = ["dtype", "head_dim", "value_dim", "causal", "varlen", "kvcache", "page_size", *SWITCHES]
        names += FUNCTION_FIELDS
        fields = {name: getattr(self, name) for name in (*names, *(feature.field for feature in FEATURES.values()))}
        fields |= {
            feature.field: feature.option.default * (feature in self.features)
            for feature in FEATURES.values()
            if feature.option
        }
        return fields | self.dtypes.overrides | {"window": TYPICAL_WINDOW if self.window else None}
