"""Recognising activations and norms in a graph, where the compiler has already broken them into primitives."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.experimental.proxy_tensor import make_fx

from qtensor.backends.formulas import ACTIVATIONS
from qtensor.backends.operands import GATED
from qtensor.ops import DTYPES

aten = torch.ops.aten
_EPS = 0.123456  # stands for any epsilon
_REDUCTIONS = (aten.mean, aten.var_mean)

# Gated activations come first, since each contains a plain one.
_SPELLINGS: list[tuple[str, Callable[..., Tensor]]] = [
    *((act, ACTIVATIONS[act]) for act in (*GATED, "gelu", "gelu_tanh", "silu")),
    ("layer_norm", lambda x: F.layer_norm(x, x.shape[-1:], eps=_EPS)),
    ("rms_norm", lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + _EPS)),
    ("rms_norm", lambda x: x * torch.rsqrt((x * x).mean(-1, keepdim=True) + _EPS)),
]


class Pattern(NamedTuple):
    act: str
    result: fx.Node
    inputs: list[fx.Node]


@dataclass
class Match:
    """`act(*xs)`, and the nodes that compute it."""

    act: str
    xs: list[fx.Node]
    nodes: set[fx.Node] = field(default_factory=set)
    eps: float = 0.0


def trace_patterns(decompositions: dict[Any, Any]) -> list[Pattern]:
    patterns = []
    for act, function in _SPELLINGS:
        with unset_fake_temporarily(), torch._guards.tracing(None), torch.no_grad():
            inputs = [torch.empty(2, 4, dtype=torch.float32, device="cpu") for _ in range(1 + (act in GATED))]
            graph = make_fx(lambda *xs, f=function: f(*xs), decompositions, tracing_mode="fake")(
                *inputs
            ).graph
        result: Any = graph.output_node().args[0]
        patterns.append(Pattern(act, result, list(graph.find_nodes(op="placeholder"))))
    return patterns


def value(node: Any) -> Any:
    """The fake tensor that describes a node's result."""
    return node.meta.get("val") if isinstance(node, fx.Node) else None


def kind(node: Any) -> Any:
    """A node's op, whatever the overload."""
    return getattr(node.target, "overloadpacket", node.target) if isinstance(node, fx.Node) else None


def same_shape(a: Any, b: Any) -> bool:
    known = torch.fx.experimental.symbolic_shapes
    a, b = value(a), value(b)
    return (
        isinstance(a, Tensor)
        and isinstance(b, Tensor)
        and known.statically_known_true(known.sym_eq(a.shape, b.shape))
    )


def is_copy(node: Any, dtype: torch.dtype) -> bool:
    """Whether the node passes its input on, or at most rounds it to fp32 or to the layer's `dtype`.

    Fused kernels compute in fp32, so dropping such a node only adds precision. Any other cast is meant.
    """
    if kind(node) is torch.ops.prims.convert_element_type:
        return node.args[1] in (torch.float32, dtype) and value(node.args[0]).dtype in DTYPES
    return kind(node) in (aten.clone, aten.alias)


def behind_copies(node: Any, dtype: torch.dtype, nodes: set[fx.Node]) -> Any:
    """The node that really computes `node`. Those in between are added to `nodes`."""
    while is_copy(node, dtype):
        nodes.add(node)
        node = node.args[0]
    return node


def narrowest(node: Any) -> Any:
    """The same values before they were widened to fp32, which are half the bytes to read."""
    widened = kind(node) is torch.ops.prims.convert_element_type and node.args[1] == torch.float32
    return node.args[0] if widened and value(node.args[0]).dtype in DTYPES else node


def operands(node: Any, op: Any) -> list[tuple[Any, Any]]:
    """Both orders of the operands, if `node` is the commutative `op`."""
    return (
        [node.args, node.args[::-1]] if kind(node) is op and len(node.args) == 2 and not node.kwargs else []
    )


def match(patterns: list[Pattern], node: Any, dtype: torch.dtype) -> Match | None:
    """The first pattern that computes `node` from inputs of its shape."""
    for pattern in patterns:
        for bound in _unify(pattern.result, node, dtype, {}):
            xs = [bound.pop(x) for x in pattern.inputs]
            if all(same_shape(x, node) for x in xs):
                eps = bound.pop(_EPS, 0.0)
                return Match(pattern.act, xs, set(bound), eps)
    return None


def _unify(pattern: Any, node: Any, dtype: torch.dtype, bound: dict[Any, Any]) -> Iterator[dict[Any, Any]]:
    """Each way to extend `bound`, which maps the pattern's inputs and epsilon, and holds the nodes passed."""
    if not isinstance(pattern, fx.Node):
        if pattern == _EPS and isinstance(node, float | int):
            yield {**bound, _EPS: float(node)}
        elif not isinstance(node, fx.Node) and pattern == node:
            yield bound
        return
    if pattern.op == "placeholder":
        if isinstance(node, fx.Node) and bound.get(pattern, narrowest(node)) is narrowest(node):
            yield {**bound, pattern: narrowest(node)}
        return
    passed: set[fx.Node] = set()
    node = behind_copies(node, dtype, passed)
    if (
        kind(node) is not kind(pattern)
        or node.kwargs != pattern.kwargs
        or len(node.args) != len(pattern.args)
    ):
        return
    bound = {**bound, **dict.fromkeys({node, *passed})}
    orders = operands(node, aten.add) or operands(node, aten.mul) or [node.args]
    if kind(node) in _REDUCTIONS:
        if node.args[1] not in ([-1], [value(node.args[0]).dim() - 1]):
            return
        orders = [(node.args[0], pattern.args[1], *node.args[2:])]
    for order in orders:
        states = [bound]
        for expected, actual in zip(pattern.args, order, strict=True):
            states = [new for state in states for new in _unify(expected, actual, dtype, state)]
        yield from states
