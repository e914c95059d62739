"""Transformers' models that accept flashgen's name, but have layers that never call the attention interface."""

import functools
import sys
import warnings
from typing import Any

from transformers import PreTrainedModel

from flashgen.errors import FlashgenWarning

NAME = "fgen"  # Transformers takes any name with "flash" in it for a build of flash-attn


@functools.cache
def watch_models() -> None:
    """Has such a model keep its own attention, and say so, when it is built or switched."""
    original = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(original)
    def checked(model: Any, *args: Any, **options: Any) -> Any:
        name = original(model, *args, **options)
        if name == NAME and (reason := own_attention(model)):
            for table in _tables(model):
                table.setdefault(NAME, table["eager"])  # flashgen's masks are eager attention's
            warnings.warn(f"attn_implementation={NAME!r} has no effect on {reason}", FlashgenWarning, stacklevel=1)
        return name

    PreTrainedModel.get_correct_attn_implementation = checked


def own_attention(model: Any) -> str | None:
    """Returns which of the model's layers run their own attention, as the end of a sentence, or None."""
    if layers := ", ".join(sorted({table["eager"].__name__ for table in _tables(model)})):
        return f"{layers}, which the model takes from its own table of attention classes: it runs eager attention"
    module = sys.modules.get(type(model.config).__module__.replace(".configuration_", ".modeling_"))
    if module is None or ".modeling_" not in module.__name__ or hasattr(module, "ALL_ATTENTION_FUNCTIONS"):
        return None
    if not any(name.endswith("Attention") for name in vars(module)):
        return None
    kind = model.config.model_type
    return f"{kind} models, which never call Transformers' attention interface: they run their own attention"


def _tables(model: Any) -> list[dict[str, Any]]:
    """Returns the dicts from an implementation's name to a class, in the source files of the model and its bases."""
    bases = [base for base in type(model).__mro__ if base not in PreTrainedModel.__mro__]
    members = [getattr(sys.modules.get(name), "__dict__", {}) for name in {base.__module__ for base in bases}]
    values = [value for scope in (*members, *map(vars, bases)) for value in scope.values()]
    return [value for value in values if type(value) is dict and isinstance(value.get("eager"), type)]
