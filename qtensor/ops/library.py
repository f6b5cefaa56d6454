"""Registration of the custom ops, through `Library`: `custom_op` costs twice as much for each call."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from qtensor.backends.plan import Outputs, Planned
from qtensor.compat.dispatcher import call_unseen, is_fake

LIBRARY = torch.library.Library("qtensor", "DEF")
OPS: list[Any] = []

# Called whenever an op is traced, which a compiler does before it reads its settings.
trace_hooks: list[Callable[[], None]] = []


def _first_tensor(args: tuple[Any, ...]) -> Tensor:
    return args[0][0] if isinstance(args[0], list) else args[0]


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any], *tags: torch.Tag) -> Any:
    """Define `qtensor::<schema>` for every device, and return the op."""

    def traced(*args: Any) -> Any:
        if is_fake(_first_tensor(args)):  # this also runs for meta tensors, with no compiler at work
            for hook in trace_hooks:
                hook()
        return fake(*args)

    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout, *tags))
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"qtensor::{name}", traced, lib=LIBRARY)
    op = getattr(torch.ops.qtensor, name).default
    op.direct = partial(call_unseen, run)  # for compiled graphs: their plain tensors need no dispatcher
    OPS.append(op)
    return op


def define_planned(schema: str, outputs: Callable[..., Outputs], build: Callable[..., None]) -> Any:
    """`define` for an op that returns `Tensor[]` and runs as a plan. `Planned` describes the arguments."""

    def fake(*args: Any) -> list[Tensor]:
        return [_first_tensor(args).new_empty(shape, dtype=dtype) for shape, dtype in outputs(*args)]

    op = define(schema, run := Planned(outputs, build), fake)
    op.known = cache(lambda digest: partial(call_unseen, run.known, digest))  # `direct`, for one signature
    return op
