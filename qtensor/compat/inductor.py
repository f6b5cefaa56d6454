"""A pass in Inductor, its decompositions, and calls in its code. Only this imports `torch._inductor`."""

from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import fx
from torch._inductor import config, custom_graph_pass, inductor_prims
from torch._inductor.codegen.custom_extern_kernel_codegen import CUSTOM_EXTERN_KERNEL_CODEGEN, CustomCodegen
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.pattern_matcher import fwd_only
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves
from xxhash import xxh3_128_hexdigest

_CONSTANTS = type(None), int, float, str, torch.dtype, torch.device, sympy.Integer
# A pass of this class is also given `is_inference`. Torch 2.11 has no such class.
_InferenceAware: Any = getattr(custom_graph_pass, "CustomInferenceAwareGraphPass", type("Absent", (), {}))


class _Pass(CustomGraphPass):
    """Runs after the user's own pass, if there is one. Torch 2.11 takes no list of passes."""

    def __init__(self, run: Callable[[fx.Graph], None], version: int, users: Any = None) -> None:
        self.run, self.version, self.users = run, version, users

    def __call__(self, graph: fx.Graph, **known: Any) -> None:
        if self.users is not None:
            self.users(graph, **known)
        self.run(graph)

    def uuid(self) -> Any:
        """Part of the compile cache's key. None turns the cache off, as a pass without a uuid would."""
        if self.users is None:
            return self.version
        users = self.users.uuid() if isinstance(self.users, CustomGraphPass) else None
        return None if users is None else (self.version, users)


class _InferenceAwarePass(_Pass, _InferenceAware):
    """For a user's pass that takes `is_inference`."""


def decomposed(function: Callable[..., Any], shapes: list[tuple[int, ...]]) -> fx.Graph:
    """The graph that Inductor would make of a function of fp32 tensors. It may be called inside a pass."""
    with unset_fake_temporarily(), torch._guards.tracing(None), torch.no_grad():
        inputs = [torch.empty(shape, dtype=torch.float32, device="cpu") for shape in shapes]
        return make_fx(lambda *xs: function(*xs), select_decomp_table(), tracing_mode="fake")(*inputs).graph


def insert_formula(before: fx.Node, function: Callable[..., Any], *inputs: Any) -> Any:
    """Add the nodes that Inductor would make of a function of some nodes, and return the result's."""
    traced = fwd_only(lambda *xs: function(*xs), [node.meta["val"] for node in inputs]).graph
    with before.graph.inserting_before(before):
        return before.graph.graph_copy(
            traced, dict(zip(traced.find_nodes(op="placeholder"), inputs, strict=True))
        )


def compute_once(vector: fx.Node) -> None:
    """Keep Inductor from inlining a vector's formula into the kernels that read it."""
    with vector.graph.inserting_after(vector):
        stored = vector.graph.call_function(inductor_prims.force_stride_order, (vector, (1,)))
    stored.meta["val"] = vector.meta["val"]
    vector.replace_all_uses_with(stored, lambda user: user is not stored)


def set_pass(run: Callable[[fx.Graph], None] | None, version: int) -> None:
    """Make `run` the last pass before Inductor's own, in this thread, or with `None` take it out."""
    current = config.post_grad_custom_pre_pass
    if isinstance(current, list | tuple):
        users = [each for each in current if not isinstance(each, _Pass) or each.users]
        new: Any = type(current)([*users, _Pass(run, version)] if run else users)
    else:
        new = current.users if isinstance(current, _Pass) else current
        if run:
            kind = _InferenceAwarePass if isinstance(new, _InferenceAware) else _Pass
            new = kind(run, version, new)
    config.post_grad_custom_pre_pass = new


def call_directly(op: Any) -> None:
    """Make generated code call `op.direct` and skip the dispatcher, which takes 5 µs of a layer's 12.

    Where no shape is dynamic, a planned op is also told its signature, which it would take as long to read.
    """

    def write_call(node: Any, writeline: Any) -> None:
        digest = hasattr(op, "known") and _digest(node)
        node.python_kernel_name += f".known({digest!r})" if digest else ".direct"
        V.graph.wrapper_code.generate_fallback_kernel(node)

    CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{op}"] = CustomCodegen(python=write_call)


def _digest(node: Any) -> str | None:
    """Of a call's plain values, and its tensors' shapes, strides, dtypes and devices, if all are constant."""
    if not all(x.has_tensor_output() for x in node.inputs):
        return None
    inputs = [([*x.get_size()], [*x.get_stride()], x.get_dtype(), x.get_device()) for x in node.inputs]
    signature = node.unflatten_args(inputs, node.constant_args)
    constant = all(isinstance(leaf, _CONSTANTS) for leaf in tree_leaves(signature))
    return xxh3_128_hexdigest(repr(signature).encode()) if constant else None
