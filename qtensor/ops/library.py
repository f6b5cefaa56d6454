"""Registration of the custom ops, through `Library`: `custom_op` costs twice as much for each call."""

from collections.abc import Callable
from typing import Any

import torch

LIBRARY = torch.library.Library("qtensor", "DEF")

# Called whenever an op is traced, which a compiler does before it reads its settings.
trace_hooks: list[Callable[[], None]] = []


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Define `qtensor::<schema>` for every device, and return the op."""

    def traced(*args: Any) -> Any:
        for hook in trace_hooks:
            hook()
        return fake(*args)

    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"qtensor::{name}", traced, lib=LIBRARY)
    return getattr(torch.ops.qtensor, name).default
