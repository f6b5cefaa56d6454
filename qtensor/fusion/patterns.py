"""Recognising formulas in a graph, where the compiler has already broken them into primitives."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from qtensor.backends.formulas import ACTIVATIONS, turn_pairs
from qtensor.backends.operands import GATED
from qtensor.ops import DTYPES

aten = torch.ops.aten
_EPS = 0.123456  # stands for any epsilon
VIEWS = (aten.view, aten.reshape, aten._unsafe_view)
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


class Patterns(NamedTuple):
    activations: list[Pattern]
    rotary: Pattern


@dataclass
class Match:
    """`act(*xs)`, the factors applied to it by their names in `ops.Input`, and the nodes that compute it."""

    act: str
    xs: list[fx.Node]
    nodes: set[fx.Node] = field(default_factory=set)
    eps: float = 0.0
    factors: dict[str, fx.Node] = field(default_factory=dict)

    def is_private(self, consumer: fx.Node) -> bool:
        """Whether nothing else reads the nodes' values. Otherwise folding them would compute them twice."""
        users = {user for node in self.nodes - {consumer} for user in node.users} - self.nodes - {consumer}
        return all(kind(user) is aten.sym_size for user in users)


def trace_patterns(decompositions: dict[Any, Any]) -> Patterns:
    def trace(act: str, function: Callable[..., Tensor], count: int) -> Pattern:
        with unset_fake_temporarily(), torch._guards.tracing(None), torch.no_grad():
            inputs = [torch.empty(3, 5, 7, 8, dtype=torch.float32, device="cpu") for _ in range(count)]
            graph = make_fx(lambda *xs: function(*xs), decompositions, tracing_mode="fake")(*inputs).graph
        result: Any = graph.output_node().args[0]
        return Pattern(act, result, list(graph.find_nodes(op="placeholder")))

    activations = [trace(act, function, 1 + (act in GATED)) for act, function in _SPELLINGS]
    return Patterns(activations, trace("rotary", turn_pairs, 3))


def value(node: Any) -> Any:
    """The fake tensor that describes a node's result."""
    return node.meta.get("val") if isinstance(node, fx.Node) else None


def kind(node: Any) -> Any:
    """A node's op, whatever the overload."""
    return getattr(node.target, "overloadpacket", node.target) if isinstance(node, fx.Node) else None


def _equal(a: Any, b: Any) -> bool:
    """Whether two shapes are equal for every value of their symbols."""
    return statically_known_true(sym_eq(tuple(a), tuple(b)))


def same_shape(a: Any, b: Any) -> bool:
    a, b = value(a), value(b)
    return isinstance(a, Tensor) and isinstance(b, Tensor) and _equal(a.shape, b.shape)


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


def is_operand(node: Any, like: fx.Node) -> bool:
    """Whether a kernel that computes `like` could read the node."""
    tensor = value(node)
    return isinstance(tensor, Tensor) and tensor.dtype in DTYPES and tensor.device == value(like).device


def unify(pattern: Pattern, node: Any, dtype: torch.dtype, full: int = 1) -> Match | None:
    """Read `node` as the pattern, with the first `full` inputs of the node's own shape."""
    for bound in _unify(pattern.result, node, dtype, {}):
        xs = [bound.pop(x) for x in pattern.inputs]
        if all(same_shape(x, node) for x in xs[:full]):
            eps = bound.pop(_EPS, 0.0)
            return Match(pattern.act, xs, set(bound), eps)
    return None


def match(patterns: Patterns, node: Any, dtype: torch.dtype) -> Match | None:
    """The first activation or norm that computes `node`."""
    return next(filter(None, (unify(pattern, node, dtype, full=2) for pattern in patterns.activations)), None)


def _less_one(node: Any) -> Any:
    """`s`, if the node is `1 + s`."""
    return next((s for s, one in operands(narrowest(node), aten.add) if one == 1), None)


# From the outside in: the factor, the op that applies it, and how to find it in that op's other operand.
_FACTORS = (
    ("mod_shift", aten.add, narrowest),
    ("mod_scale", aten.mul, _less_one),
    ("norm_weight", aten.mul, narrowest),
)


def match_modulated(patterns: Patterns, top: fx.Node, dtype: torch.dtype, depth: int = 0) -> Match | None:
    """Read `top` as `act(x) · norm_weight · (1 + mod_scale) + mod_shift`, with any of the factors absent."""
    if found := match(patterns, top, dtype):
        return found
    passed: set[fx.Node] = set()
    node = behind_copies(top, dtype, passed)
    for level, (name, op, find) in enumerate(_FACTORS[depth:], depth + 1):
        for inner, other in operands(node, op):
            factor = narrowest(find(other))
            fits = same_shape(inner, top) and is_operand(factor, top)
            if fits and (found := match_modulated(patterns, inner, dtype, level)):
                found.nodes |= {node, *passed}
                found.factors[name] = factor
                return found
    return None


def _orders(pattern: fx.Node, node: Any) -> list[Any]:
    """The ways to pair the node's arguments with the pattern's. Sizes and axes are checked here."""
    if kind(pattern) in VIEWS and kind(node) in VIEWS:
        # Only the last axis is cut into pairs, or joined again.
        new, old = value(node).shape, value(node.args[0]).shape
        fits = (
            len(new) == value(pattern).dim()
            and _equal(new[:3], old[:3])
            and _equal(new[4:], value(pattern).shape[4:])
        )
        return [(node.args[0], pattern.args[1])] if fits else []
    if (
        kind(node) is not kind(pattern)
        or node.kwargs != pattern.kwargs
        or len(node.args) != len(pattern.args)
    ):
        return []
    if kind(node) in _REDUCTIONS:
        last = node.args[1] in ([-1], [value(node.args[0]).dim() - 1])
        return [(node.args[0], pattern.args[1], *node.args[2:])] if last else []
    return operands(node, aten.add) or operands(node, aten.mul) or [node.args]


def _unify_all(patterns: Any, nodes: Any, dtype: torch.dtype, bound: dict[Any, Any]) -> list[dict[Any, Any]]:
    states = [bound]
    for pattern, node in zip(patterns, nodes, strict=True):
        states = [new for state in states for new in _unify(pattern, node, dtype, state)]
    return states


def _unify(pattern: Any, node: Any, dtype: torch.dtype, bound: dict[Any, Any]) -> Iterator[dict[Any, Any]]:
    """Each way to extend `bound`, which maps the pattern's inputs and epsilon, and holds the nodes passed."""
    if isinstance(pattern, list):
        if isinstance(node, list) and len(node) == len(pattern):
            yield from _unify_all(pattern, node, dtype, bound)
    elif not isinstance(pattern, fx.Node):
        if pattern == _EPS and isinstance(node, float | int):
            yield {**bound, _EPS: float(node)}
        elif not isinstance(node, fx.Node) and pattern == node:
            yield bound
    elif pattern.op == "placeholder":
        if isinstance(node, fx.Node) and bound.get(pattern, narrowest(node)) is narrowest(node):
            yield {**bound, pattern: narrowest(node)}
    else:
        passed: set[fx.Node] = set()
        node = behind_copies(node, dtype, passed)
        for order in _orders(pattern, node):
            yield from _unify_all(pattern.args, order, dtype, {**bound, **dict.fromkeys({node, *passed})})
