"""Merges layers that share an input, then folds what precedes and follows each into its arguments."""

import operator
from typing import Any, cast

import torch
from torch import fx

from qtensor import ops
from qtensor.backends.operands import NORMS
from qtensor.fusion.attention import fold_rotary
from qtensor.fusion.patterns import (
    Match,
    Patterns,
    behind_copies,
    is_copy,
    is_operand,
    kind,
    match,
    match_modulated,
    narrowest,
    operands,
    same_shape,
    value,
)
from qtensor.ops.arguments import PART_ALIGNMENT, split

aten = torch.ops.aten

# Merged outputs all exist at once. Four covers q, k, v and an MLP, and stops a whole model's blocks, which
# may share a text input, from merging into one.
MAX_MERGED = 4


def fuse(graph: fx.Graph, patterns: Patterns) -> None:
    if not _layers(graph):
        return
    _merge_siblings(graph)
    for node in _layers(graph):
        _fold_prologue(node, patterns)
    fold_rotary(graph, patterns)
    graph.eliminate_dead_code()
    for node in _layers(graph):
        _fold_epilogue(node)
    graph.lint()


def _layers(graph: fx.Graph) -> list[fx.Node]:
    nodes = graph.find_nodes(op="call_function", target=ops.linear)
    return [node for node in nodes if all(kind(user) is operator.getitem for user in node.users)]


def _set_arguments(node: fx.Node, source: ops.Input, linear: ops.Linear) -> None:
    node.args = (*source, *linear)
    node.meta.pop("eager_input_vals", None)


def _merge_siblings(graph: fx.Graph) -> None:
    position = {node: i for i, node in enumerate(graph.nodes)}
    leaders: dict[Any, fx.Node] = {}
    for node in _layers(graph):
        source, linear = split(node.args)
        if linear.residual is not None:
            continue
        key = (*source.xs, *source[1:], linear.x_scale)
        leader = leaders.get(key, node)
        ready = all(position[operand] < position[leader] for operand in node.all_input_nodes)
        if leader is node or not ready or len(value(leader)) + len(value(node)) > MAX_MERGED:
            leaders[key] = node
            continue
        _set_arguments(
            leader, source, linear._replace(weights=split(leader.args)[1].weights + linear.weights)
        )
        for user in list(node.users):
            user.args = (leader, cast(int, user.args[1]) + len(value(leader)))
        leader.meta["val"] = [*value(leader), *value(node)]
        graph.erase_node(node)


def _match_cat(patterns: Patterns, top: fx.Node, source: ops.Input) -> Match | None:
    """Read `top` as activations joined along the last axis."""
    passed: set[fx.Node] = set()
    cat = behind_copies(top, source.dtype, passed)
    if kind(cat) is not aten.cat or (*cat.args, 0)[1] not in (-1, value(cat).dim() - 1):
        return None
    widths = [value(part).shape[-1] for part in cat.args[0]]
    if any(not isinstance(w, int) or w == 0 or w % max(PART_ALIGNMENT, source.group_size) for w in widths):
        return None
    parts = []
    for part in cat.args[0]:
        found = match(patterns, part, source.dtype)
        usable = found and found.act not in NORMS and found.is_private(cat)
        parts.append(found if found and usable else Match("none", [narrowest(part)]))
    return Match(" ".join(part.act for part in parts), [x for part in parts for x in part.xs], {cat, *passed})


def _fold_prologue(node: fx.Node, patterns: Patterns) -> None:
    source, linear = split(node.args)
    if not source.is_plain() or linear.x_scale is not None:
        return
    top: Any = source.xs[0]
    found = match_modulated(patterns, top, source.dtype) or _match_cat(patterns, top, source)
    if found and found.is_private(node) and all(is_operand(x, top) for x in found.xs):
        changes: dict[str, Any] = {"xs": found.xs, "acts": found.act, "eps": found.eps, **found.factors}
        _set_arguments(node, source._replace(**changes), linear)


def _only_user(node: fx.Node) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _follow(chain: list[fx.Node], op: Any, dtype: torch.dtype) -> Any:
    """Extend the chain through copies, then through `op` if that comes next. Returns its other operand."""
    while is_copy(user := _only_user(chain[-1]), dtype):
        chain.append(user)
    for this, other in operands(user, op):
        if this is chain[-1] and other is not this and same_shape(user, this) and is_operand(other, this):
            chain.append(user)
            return narrowest(other)
    return None


def _fold_epilogue(node: fx.Node) -> None:
    source, linear = split(node.args)
    output = _only_user(node)
    if output is None or len(value(node)) != 1 or linear.residual is not None:
        return
    chain = [output]
    gate = _follow(chain, aten.mul, source.dtype)
    residual = _follow(chain, aten.add, source.dtype)
    if not same_shape(residual, output):
        return
    dtype = torch.promote_types(source.dtype, value(residual).dtype)
    while value(chain[-1]).dtype != dtype and is_copy(_only_user(chain[-1]), source.dtype):
        chain.append(_only_user(chain[-1]))
    last = chain[-1]
    if value(last).dtype != dtype or not value(last).is_contiguous():
        return
    # The residual may be computed after the layer, so the layer moves to where the sum was.
    last.prepend(node)
    last.prepend(output)
    _set_arguments(node, source, linear._replace(residual=residual, residual_scale=gate))
    node.meta["val"], output.meta["val"] = [value(last)], value(last)
    last.replace_all_uses_with(output)
    for dead in reversed(chain[1:]):
        node.graph.erase_node(dead)
