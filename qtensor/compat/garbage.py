"""Compiling leaves garbage with weak references to the weights, and `swap_tensors` refuses such a tensor."""

import gc

from torch._guards import CompileContext

_pending = False


def collect_after_compiling() -> None:
    """Call before making a tensor from another's parts. The first call after a compiler's collects.

    Dynamo does that for each weight that it meets. `Module.to` and group offloading do it before they swap.
    """
    global _pending
    if CompileContext.try_get() is not None:
        _pending = True
    elif _pending:
        _pending = False
        gc.collect()
