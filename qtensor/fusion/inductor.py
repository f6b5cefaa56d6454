"""The only module that imports `torch._inductor`."""

from functools import cache
from typing import Any

from torch import fx
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.decomposition import select_decomp_table

from qtensor.fusion.patterns import Patterns, trace_patterns
from qtensor.fusion.rewrite import fuse
from qtensor.tensor import SOURCE_HASH


@cache
def _patterns() -> Patterns:
    return trace_patterns(select_decomp_table())


class FusionPass(CustomGraphPass):
    """Runs after the passes that the user had set."""

    def __init__(self, previous: Any) -> None:
        self.previous = previous
        self.others = previous if isinstance(previous, list | tuple) else [previous] if previous else []

    def __call__(self, graph: fx.Graph) -> None:
        for other in self.others:
            other(graph)
        fuse(graph, _patterns())

    def uuid(self) -> Any:
        """Part of the compile cache's key. None turns the cache off, as a pass without a uuid would."""
        others = [other.uuid() if isinstance(other, CustomGraphPass) else None for other in self.others]
        return None if None in others else (SOURCE_HASH, *others)


def install(enabled: bool) -> None:
    current = config.post_grad_custom_pre_pass
    if isinstance(current, FusionPass):
        if not enabled:
            config.post_grad_custom_pre_pass = current.previous
    elif enabled:
        config.post_grad_custom_pre_pass = FusionPass(current)
