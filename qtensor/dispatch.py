"""The tables that route operations on a `QuantizedTensor`, and the fallback that dequantizes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_map_only

Handler = TypeVar("Handler", bound=Callable[..., Any])

# A handler takes the operation's own arguments, and returns NotImplemented to pass them on.
ATEN_HANDLERS: dict[Any, Callable[..., Any]] = {}
FUNCTION_HANDLERS: dict[Any, Callable[..., Any]] = {}

_fallback_allowed = ContextVar("fallback_allowed", default=True)


def implements(*operations: Any) -> Callable[[Handler], Handler]:
    """Register a handler for aten overloads (below autograd) or torch functions (above it)."""

    def register(handler: Handler) -> Handler:
        for operation in operations:
            table = ATEN_HANDLERS if isinstance(operation, torch._ops.OpOverload) else FUNCTION_HANDLERS
            table[operation] = handler
        return handler

    return register


@contextmanager
def no_fallback() -> Iterator[None]:
    """Inside, an operation that would dequantize a whole weight raises instead, naming the op."""
    token = _fallback_allowed.set(False)
    try:
        yield
    finally:
        _fallback_allowed.reset(token)


def dispatch(cls: Any, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an aten op by its handler, else by its decomposition, else on dequantized operands."""
    if (handler := ATEN_HANDLERS.get(op)) and (result := handler(*args, **kwargs)) is not NotImplemented:
        return result
    # Composite ops arrive whole under inference_mode.
    if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    if op._schema.is_mutable:
        raise NotImplementedError(f"{op} would write to a copy of a QuantizedTensor")
    if not _fallback_allowed.get():
        raise RuntimeError(f"{op} would dequantize a QuantizedTensor, inside no_fallback()")
    args, kwargs = tree_map_only(cls, cls.dequantize, (args, kwargs))
    return op(*args, **kwargs)
