"""What is to be computed: a problem's sizes, its class and its size bucket."""

import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from flashgen.arithmetic import maximum, refuse, select
from flashgen.errors import ArgumentError
from flashgen.scalars import counted, shown
from flashgen.spec.attention import SWITCHES, layouts
from flashgen.spec.attention import AttentionSpec as AttentionSpec
from flashgen.spec.dtypes import ITEMSIZE as ITEMSIZE
from flashgen.spec.dtypes import Dtypes, parse_dtypes
from flashgen.spec.dtypes import parse_dtype as parse_dtype
from flashgen.spec.features import FEATURES, FUNCTION_FIELDS, OPTIONS
from flashgen.spec.parsing import MAX_SIZE as MAX_SIZE
from flashgen.spec.parsing import Causal as Causal
from flashgen.spec.parsing import Window as Window
from flashgen.spec.parsing import parse_causal as parse_causal
from flashgen.spec.parsing import parse_flag, parse_size
from flashgen.spec.parsing import parse_window as parse_window

if TYPE_CHECKING:  # only a problem with a function imports these, so that importing flashgen is quick
    from flashgen.spec.capture import Capture, Function
    from flashgen.spec.functions import UserFunction

Mask = Literal["bool", "bias"] | None

MAX_HEAD_DIM = 576
MAX_VALUE_DIM = 512
MAX_BACKWARD_DIM = 512
MAX_ROWS = 2**35  # of Q or K; more than any GPU holds at 16 bytes a row
TYPICAL_BATCH, TYPICAL_QUERIES, TYPICAL_KEYS = 8, 512, 8192
_FLAGS = [feature.field for feature in FEATURES.values() if feature.field != "dense_mask"] + ["captured_grad"]
RELEASED_FIELDS = 18  # the fields of Problem that the first release has; later ones are declared after them
_feature_fields = operator.attrgetter(*(feature.field for feature in FEATURES.values()))


@functools.cache
def _tags(mask: Mask, *switches: bool) -> tuple[str, ...]:
    every = zip(FEATURES.values(), switches, strict=True)
    return tuple(feature.tag for feature, on in every if on and (feature.field != "mask" or feature.tag == mask))


@functools.lru_cache(maxsize=256)  # so that a class works out its arguments once
def _spec(dtypes: tuple[str, str | None, str | None], *rest: Any) -> AttentionSpec:
    return AttentionSpec(Dtypes.of(*dtypes), *rest)


class Bucket(NamedTuple):
    """The sizes that share a winner, each rounded up to a power of two."""

    batch_heads: int
    seqlen_q: int
    seqlen_k: int
    window: int  # the keys that it spans; 1 without one

    def __str__(self) -> str:
        window = f"-w{self.window}" if self.window > 1 else ""
        return f"bh{self.batch_heads}-q{self.seqlen_q}-k{self.seqlen_k}{window}"


@dataclass(frozen=True, init=False)
class Problem:
    """The shape, precision and features of an attention call.

    `kv_heads` defaults to `heads`, `seqlen_k` to `seqlen_q`, and `value_dim` to `head_dim`. With `varlen` or `kvcache`,
    `batch` counts the sequences and the lengths are the most that the host knows one can have. With `backward`, the
    problem is that call's gradients.

    `kv_dtype="fp8"` puts an FP8 K and V under a 16-bit Q, and `out_dtype="fp32"` leaves the output unrounded. Both are
    None where they follow from `dtype`. With `shared_kv`, V is the first columns of K, as in latent attention. With
    `batch_invariant`, a sequence's result has the same bits whatever else is in the batch.

    `score_mod` and `mask_mod` take functions, and hold their graphs. `capture` then keeps the functions and what they
    read, so that tuning times with real values. It is neither compared nor stored. With `block_mask`
    a call brings lists of blocks, and with `dense_mask` its `mask` differs from query to query. `bias_grad` and
    `alibi_grad` ask a backward pass for the gradients of the bias and of the slopes. `captured_grad` asks for those of
    all that `score_mod` reads, and without it a tensor's `requires_grad` decides.
    """

    __slots__ = "__dict__", "__weakref__", "_spec"  # so that `vars` has only the fields

    batch: int
    heads: int
    kv_heads: int
    seqlen_q: int
    seqlen_k: int
    head_dim: int
    value_dim: int
    dtype: str
    causal: Causal
    window: Window | None
    softcap: float
    alibi: bool
    sinks: bool
    mask: Mask
    varlen: bool
    kvcache: bool
    page_size: int | None
    backward: bool
    score_mod: "UserFunction | None"
    mask_mod: "UserFunction | None"
    capture: "Capture | None" = field(compare=False, repr=False)
    block_mask: bool
    dense_mask: bool
    dropout: float
    bias_grad: bool
    alibi_grad: bool
    kv_dtype: str | None
    out_dtype: str | None
    shared_kv: bool
    batch_invariant: bool

    def __init__(
        self,
        *,
        batch: int = 1,
        heads: int,
        kv_heads: int | None = None,
        seqlen_q: int,
        seqlen_k: int | None = None,
        head_dim: int,
        value_dim: int | None = None,
        dtype: object = "fp16",
        causal: Causal = False,
        window: tuple[int | None, int | None] | None = None,
        softcap: float | None = 0.0,
        alibi: bool = False,
        sinks: bool = False,
        mask: Mask = None,
        varlen: bool = False,
        kvcache: bool = False,
        page_size: int | None = None,
        backward: bool = False,
        score_mod: "Function" = None,
        mask_mod: "Function" = None,
        capture: "Capture | None" = None,
        block_mask: bool = False,
        dense_mask: bool = False,
        dropout: float | None = 0.0,
        bias_grad: bool = False,
        alibi_grad: bool = False,
        captured_grad: bool = False,
        kv_dtype: object = None,
        out_dtype: object = None,
        shared_kv: bool = False,
        batch_invariant: bool = False,
    ) -> None:
        if mask is not None and (not isinstance(mask, str) or mask not in ("bool", "bias")):
            raise ArgumentError(f"mask is {shown(mask)}: in a Problem it is None, 'bool' or 'bias'")
        causal, dtypes = parse_causal(causal), parse_dtypes(dtype, kv_dtype, out_dtype)
        vars(self).update(
            batch=parse_size("batch", batch, 0, MAX_SIZE),
            heads=parse_size("heads", heads, 1, MAX_SIZE),
            kv_heads=parse_size("kv_heads", heads if kv_heads is None else kv_heads, 1, MAX_SIZE),
            seqlen_q=parse_size("seqlen_q", seqlen_q, 0, MAX_SIZE),
            seqlen_k=parse_size("seqlen_k", seqlen_q if seqlen_k is None else seqlen_k, 0, MAX_SIZE),
            head_dim=parse_size("head_dim", head_dim, 1, MAX_HEAD_DIM),
            value_dim=parse_size(
                "value_dim (by default the head dim)", head_dim if value_dim is None else value_dim, 1, MAX_VALUE_DIM
            ),
            dtype=dtypes.q,
            causal=causal,
            window=parse_window(window, causal),
            softcap=OPTIONS["softcap"].parse(softcap),
            alibi=parse_flag("alibi", alibi),
            sinks=parse_flag("sinks", sinks),
            mask=mask,
            varlen=parse_flag("varlen", varlen),
            kvcache=parse_flag("kvcache", kvcache),
            page_size=None if page_size is None else parse_size("page_size", page_size, 1, MAX_SIZE),
            backward=parse_flag("backward", backward),
            score_mod=None,
            mask_mod=None,
            capture=None,
            block_mask=parse_flag("block_mask", block_mask),
            dense_mask=parse_flag("dense_mask", dense_mask),
            dropout=OPTIONS["dropout"].parse(dropout),
            bias_grad=parse_flag("bias_grad", bias_grad),
            alibi_grad=parse_flag("alibi_grad", alibi_grad),
            **dtypes.overrides,
            shared_kv=parse_flag("shared_kv", shared_kv),
            batch_invariant=parse_flag("batch_invariant", batch_invariant),
        )
        if score_mod is not None or mask_mod is not None or capture is not None or captured_grad is not False:
            from flashgen.spec.capture import parse_functions

            functions = {"score_mod": score_mod, "mask_mod": mask_mod}
            every_grad = parse_flag("captured_grad", captured_grad)
            vars(self).update(parse_functions(functions, capture, self.backward, every_grad))
            if every_grad and not self.captured_grad:
                raise ArgumentError("captured_grad needs backward, and a score_mod that reads an array of floats")
        self._check_together()

    def _check_together(self) -> None:
        if self.heads % self.kv_heads:
            raise ArgumentError(
                f"{self.kv_heads} KV heads do not divide {counted(self.heads, 'query head')}: "
                "heads must be a multiple of kv_heads"
            )
        ragged = self.varlen or self.kvcache
        if self.varlen and self.kvcache:
            raise ArgumentError(
                "varlen and kvcache are two kinds of call: for packed queries over a paged cache, use varlen"
            )
        if self.page_size and not ragged:
            raise ArgumentError("page_size describes a KV cache: use it with kvcache or varlen")
        if self.mask and ragged:
            raise ArgumentError(
                "a mask does not combine with varlen or kvcache, whose lengths already hide the padding"
            )
        if self.block_mask and ragged:
            raise ArgumentError("block_mask is for one pair of lengths: with varlen or kvcache, use mask_mod alone")
        if self.dense_mask and not self.mask:
            raise ArgumentError("dense_mask describes a mask: give its kind too, 'bool' or 'bias'")
        if self.dropout and (self.kvcache or self.page_size):
            raise ArgumentError("dropout is for training, and a KV cache has no backward pass: leave dropout out")
        if self.bias_grad and not (self.backward and self.mask == "bias"):
            raise ArgumentError("bias_grad asks for the gradient of a bias: it needs backward, and mask='bias'")
        if self.alibi_grad and not (self.backward and self.alibi):
            raise ArgumentError("alibi_grad asks for the gradient of the slopes: it needs backward and alibi")
        if self.shared_kv and self.value_dim > self.head_dim:
            raise ArgumentError(f"with shared_kv, V is part of K: {self.value_dim} columns do not fit {self.head_dim}")
        if self.backward:
            self._check_backward()
        self.check_size()

    def check_size(self) -> None:
        # The lengths of a ragged batch are bounds, which its sequences need not all reach.
        ragged = self.varlen or self.kvcache
        rows = 0 if ragged else self.batch * maximum(self.heads * self.seqlen_q, self.kv_heads * self.seqlen_k)
        packed = self.seqlen_q * (self.heads // self.kv_heads) if self.kvcache else 0
        too_large = (rows > MAX_ROWS) | (maximum(self.batch * self.heads, packed) > MAX_SIZE)
        refuse(too_large, "no GPU can hold this problem ({}): use a smaller batch, head count or length", self)
        if self.score_mod or self.mask_mod:
            from flashgen.spec.functions import MAX_INDEX

            most = maximum(maximum(self.batch, self.heads), maximum(self.seqlen_q, self.seqlen_k))
            message = "a function's indices go to {}, and a batch, a head count or a length is {}: split the call"
            refuse(most > MAX_INDEX, message + ", or state the longest sequence" * self.varlen, MAX_INDEX, most)

    def _check_backward(self) -> None:
        if self.kvcache or self.page_size:
            raise ArgumentError("a KV cache has no backward pass: train with attention, or with unpaged varlen")
        if "fp8" in (self.dtype, self.kv_dtype):
            raise ArgumentError("fp8 has no backward pass: train in bf16, fp16 or fp32")
        for name in "out_dtype", "shared_kv", "batch_invariant":
            if getattr(self, name):
                raise ArgumentError(f"{name} describes a forward pass: leave it out of a backward problem")
        if (dim := max(self.head_dim, self.value_dim)) > MAX_BACKWARD_DIM:
            raise ArgumentError(f"a head dim of {dim} has no backward pass: the most is {MAX_BACKWARD_DIM}")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    @property
    def spec(self) -> AttentionSpec:
        if (spec := getattr(self, "_spec", None)) is None:
            object.__setattr__(self, "_spec", spec := self._find_spec())
        return spec

    def _find_spec(self) -> AttentionSpec:
        tags = _tags(self.mask, *map(bool, _feature_fields(self)))
        sizes = self.head_dim, self.value_dim, self.heads // self.kv_heads
        layout = *layouts(self.varlen, self.kvcache, self.page_size), self.page_size
        dtypes, masks = (self.dtype, self.kv_dtype, self.out_dtype), (bool(self.causal), self.window is not None)
        switches = self.backward, self.shared_kv, self.batch_invariant
        return _spec(dtypes, *sizes, *layout, *masks, tags, *switches, self.score_mod, self.mask_mod)

    @property
    def captured(self) -> Mapping[str, Any]:
        """The arrays and numbers that the functions read when they were traced, on the host and by name."""
        return self.capture.values if self.capture else {}

    @property
    def callables(self) -> Mapping[str, Callable[..., Any]]:
        """The functions as the user wrote them, by field. A stored or pickled problem has only their graphs."""
        return self.capture.callables if self.capture else {}

    @property
    def examples(self) -> Mapping[str, Any]:
        """The value of each such number and the shape of each such array, which a stored problem has too."""
        functions = filter(None, (self.score_mod, self.mask_mod))
        return {name: example for function in functions for name, example in function.examples.items()}

    @property
    def values_digest(self) -> str:
        """A hash of what is known of those values, since they decide how many tiles are skipped. It may be empty."""
        from flashgen.spec.capture import digest_of

        return digest_of({**self.examples, **self.captured})

    @property
    def captured_grad(self) -> bool:
        """Whether the gradient of any array that `score_mod` reads is wanted."""
        return self.score_mod is not None and any(array.grad for array in self.score_mod.arrays)

    @property
    def sparse(self) -> bool:
        """Whether values decide which tiles are skipped. `flops` and `traffic` count those tiles too."""
        return self.mask_mod is not None or self.block_mask or (self.dense_mask and self.mask == "bool")

    @property
    def bucket(self) -> Bucket:
        batch, seqlen_q, seqlen_k = self.batch, self.seqlen_q, self.seqlen_k
        if self.batch_invariant:  # typical sizes stand in for those that depend on the other sequences
            batch, seqlen_q = TYPICAL_BATCH, TYPICAL_QUERIES if self.varlen else seqlen_q
            seqlen_k = TYPICAL_KEYS if self.varlen or self.kvcache else seqlen_k
        span = min(sum(self.reach) + 1, seqlen_k) if self.window else 1
        sizes = batch * self.heads, seqlen_q, seqlen_k, span
        return Bucket(*[1 << max(size - 1, 0).bit_length() for size in sizes])

    def as_dict(self) -> dict[str, Any]:
        """Returns every field that is compared, as JSON can hold it and as the constructor takes it."""
        values = {one.name: getattr(self, one.name) for one in fields(self) if one.compare}
        return values | {name: values[name].to_json() for name in FUNCTION_FIELDS if values[name]}

    def to_json(self) -> dict[str, Any]:
        """Returns the fields for a stored file. One that the first release lacks is left out while it has its default,
        so that an older install still reads the file."""
        defaults, every = type(self).__init__.__kwdefaults__ or {}, enumerate(self.as_dict().items())
        return {name: value for place, (name, value) in every if place < RELEASED_FIELDS or value != defaults[name]}

    def rounded_up(self) -> "Problem":
        """Returns the problem that stands for this one's class and bucket."""
        batch_heads, seqlen_q, seqlen_k, span = self.bucket
        batch, group = TYPICAL_BATCH if self.batch_invariant else 1, self.heads // self.kv_heads
        kv_heads = max(1, batch_heads // batch // group)
        sizes: dict[str, Any] = {
            "heads": kv_heads * group,
            "kv_heads": kv_heads,
            "seqlen_q": seqlen_q,
            "seqlen_k": seqlen_k,
        }
        if self.window:
            sizes["window"] = (min(span, MAX_SIZE // 2) - 1, 0) if self.causal else (span // 2, (span - 1) // 2)
        try:
            return replace(self, batch=batch, causal=bool(self.causal), **sizes)
        except ArgumentError:  # rounding took it past the limits
            return self

    @property
    def empty(self) -> bool:
        """Whether there is no score to compute."""
        return not (self.batch and self.seqlen_q and self.seqlen_k)

    @property
    def diagonal(self) -> int:
        """Query i stands at key i + diagonal. The causal mask, the window and ALiBi all measure from there."""
        return select(self.causal == "top_left", 0, self.seqlen_k - self.seqlen_q)

    @property
    def reach(self) -> tuple[int, int]:
        """How many keys a query sees to its left and to its right. No limit is a number that no length exceeds."""
        if not self.window:
            return MAX_SIZE - 1, 0 if self.causal else MAX_SIZE - 1
        left, right = self.window
        return select(left < 0, MAX_SIZE - 1, left), select(right < 0, MAX_SIZE - 1, right)

    @property
    def nbytes(self) -> int:
        """The bytes of Q, K, V and O, and in a backward pass of their gradients too."""
        return self._bytes_with(self.seqlen_k)

    @property
    def traffic(self) -> int:
        """The fewest bytes that a call must move: `nbytes` without the keys that no query's window reaches."""
        return self._bytes_with(min(self.seqlen_k, sum(self.reach) + self.seqlen_q))

    def _bytes_with(self, seqlen_k: int) -> int:
        queries, keys = self.batch * self.heads * self.seqlen_q, self.batch * self.kv_heads * seqlen_k
        dtypes = self.spec.dtypes
        query_bytes = self.head_dim * ITEMSIZE[dtypes.q] + self.value_dim * ITEMSIZE[dtypes.out]
        key_bytes = (self.head_dim + (0 if self.shared_kv else self.value_dim)) * ITEMSIZE[dtypes.kv]
        return (queries * query_bytes + keys * key_bytes) * (2 if self.backward else 1)

    @property
    def flops(self) -> int:
        """The work of the two GEMMs, or of the backward pass's five, over the scores that the causal mask and the
        window leave."""

        def keys_before(offset: int) -> int:
            """Returns the sum, over the queries, of the keys that lie before the query's position plus `offset`."""

            def total(rows: int) -> int:  # of min(i, seqlen_k), for 0 <= i < rows
                rising = max(min(rows, self.seqlen_k), 0)
                return rising * (rising - 1) // 2 + max(rows - self.seqlen_k, 0) * self.seqlen_k

            return total(self.seqlen_q + self.diagonal + offset) - total(self.diagonal + offset)

        left, right = self.reach
        scores = keys_before(right + 1) - keys_before(-left)
        depth = 3 * self.head_dim + 2 * self.value_dim if self.backward else self.head_dim + self.value_dim
        return 2 * self.batch * self.heads * scores * depth

    def __str__(self) -> str:
        def both(first: int, second: int, separator: str) -> str:
            return f"{first}" if first == second else f"{first}{separator}{second}"

        parts = (
            f"batch {self.batch}",
            f"heads {both(self.heads, self.kv_heads, '/')}",
            f"length {both(self.seqlen_q, self.seqlen_k, ' x ')}",
            f"head dim {both(self.head_dim, self.value_dim, '/')}",
            self.dtype,
            self.kv_dtype and f"{self.kv_dtype} K and V",
            self.out_dtype and f"{self.out_dtype} output",
            self.causal and ("causal top left" if self.causal == "top_left" else "causal"),
            self.window and f"window {self.window[0]}:{self.window[1]}",
            *(f"{name} {value:g}" for name in OPTIONS if (value := getattr(self, name))),
            self.mask and f"{'dense ' * self.dense_mask}{self.mask} mask",
            *(f"{function.kind}_mod {function.digest}" for function in self.spec.functions),
            *(name for name in (*_FLAGS, "varlen", "kvcache", *SWITCHES) if getattr(self, name) is True),
            self.page_size and f"pages of {self.page_size}",
        )
        return ", ".join(str(part) for part in parts if part)
