"""The results of a backward pass."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from flashgen.tracing import Traced


class Gradients(NamedTuple):
    """The results of a backward pass. Each has the shape of its input. `dsinks` is float32, or None without sinks.

    It unpacks into these four. `dbias`, `dalibi_slopes` and `captured` are attributes only.
    """

    dq: Any
    dk: Any
    dv: Any
    dsinks: Any = None

    @property
    def dbias(self) -> Any:
        """The float32 gradient of a float `mask`, or None without `bias_grad=True`."""
        return _added(self).get("dmask")

    @property
    def dalibi_slopes(self) -> Any:
        """The float32 gradient of the slopes, or None without `alibi_grad=True`."""
        return _added(self).get("dalibi_slopes")

    @property
    def captured(self) -> tuple[Any, ...]:
        """With `captured_grad=True`, the float32 gradient of each array of floats that `score_mod` reads, in the order
        in which it first reads them. Otherwise it is empty."""
        return tuple(value for name, value in _added(self).items() if name.startswith("dscore_array"))


class MoreGradients(Gradients):
    """A named tuple holds nothing beside its fields, and a subclass can. A copy from `_replace` has only the fields."""

    added: dict[str, Any]


def _added(gradients: Gradients) -> dict[str, Any]:
    return getattr(gradients, "added", {})


def as_gradients(names: Iterable[str], results: Sequence[Any]) -> Gradients:
    """Returns the results that have these names, which are those of `AttentionSpec.outputs`."""
    names = tuple(names)
    if names == Gradients._fields[: len(names)]:
        return Gradients(*results)
    if isinstance(results[0], Traced):  # Dynamo comes here too, and cannot follow `performer`
        return results[0].trace.perform(_with_added, names, *results)  # type: ignore[no-any-return]
    return _with_added(names, *results)


def _with_added(names: tuple[str, ...], *results: Any) -> Gradients:
    named = dict(zip(names, results, strict=True))
    gradients = MoreGradients(*[named.pop(name, None) for name in Gradients._fields])
    gradients.added = named
    return gradients


def gradient_of(gradients: Gradients, name: str) -> Any:
    """Returns the gradient of the input of this name."""
    return getattr(gradients, f"d{name}") if f"d{name}" in Gradients._fields else _added(gradients)[f"d{name}"]
