"""Respells what ComfyUI's graphs do in their own way, so that the later rules recognise it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from qtensor.backends.formulas import activate
from qtensor.backends.operands import Part, Prologue
from qtensor.compat.inductor import compute_once, insert_formula
from qtensor.fusion.graph import (
    VIEWS,
    drop_dead_code,
    equal_shapes,
    is_operand,
    kind,
    layers,
    set_arguments,
    value,
)
from qtensor.fusion.rotations import turn_by_matrices
from qtensor.ops.arguments import split

aten = torch.ops.aten
# comfy-kitchen's opaque ops. For the rotary embedding: how many tensors each turns.
_ROPES = {"apply_rope": 2, "apply_rope1": 1, "rms_rope": 2, "rms_rope1": 1}
_MODULATED_NORMS = {"adaln": "layer_norm", "rms_adaln": "rms_norm"}
_TOKEN_AXES = 3  # an `addcmul` on more axes may be part of a rotary embedding, which is matched with it


def apply(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        name = _kitchen_name(node)
        if kind(node) in (aten.addcmul, aten.mul) and value(node).dim() <= _TOKEN_AXES:
            node.replace_all_uses_with(_without_addcmul(node))
        elif name in _MODULATED_NORMS and len(node.args) == 4:
            formula = partial(_modulated_norm, _MODULATED_NORMS[name], node.args[3])
            node.replace_all_uses_with(insert_formula(node, formula, *node.args[:3]))
        elif name in _ROPES:
            _lower_rope(node, _ROPES[name])
        elif node.target is aten.pow.Scalar and (value(node).dim(), value(node).dtype) == (1, torch.float64):
            compute_once(node)  # the rotary frequencies, or each entry of the tables would take that power
    drop_dead_code(graph)
    for node in layers(graph):
        _restore_rank(node)


def _kitchen_name(node: Any) -> str | None:
    is_kitchens = getattr(node.target, "namespace", None) == "comfy_kitchen" and not node.kwargs
    return kind(node).__name__ if is_kitchens else None


def _without_addcmul(node: Any) -> fx.Node:
    """ComfyUI modulates and gates with `addcmul`. Inductor keeps it, or expands it with a factor of 1."""
    if kind(node) is aten.addcmul:
        fits = node.kwargs.get("value", 1) == 1 and is_operand(node, node)
        return insert_formula(node, partial(_addcmul, value(node).dtype), *node.args) if fits else node
    x, factor = node.args
    is_copy = type(factor) is int and factor == 1 and value(x).dtype == value(node).dtype
    # Outside a formula, `x * 1` may be an output, which must not share its memory with `x`.
    return x if is_copy and all(kind(user) in (aten.mul, aten.add) for user in node.users) else node


def _addcmul(dtype: torch.dtype, addend: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return (addend.float() + a.float() * b.float()).to(dtype)


def _modulated_norm(norm: str, eps: float, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return activate(Prologue((Part(norm, x),), eps, None, scale, shift)).to(x.dtype)


def _turned(eps: float, x: Tensor, table: Tensor, weight: Tensor | None = None) -> Tensor:
    normed = x if weight is None else activate(Prologue((Part("rms_norm", x),), eps, weight))
    return turn_by_matrices(normed.to(table.dtype), table).to(x.dtype)


def _lower_rope(node: Any, count: int) -> None:
    """Its arguments are the tensors, the table and, with a norm, a weight for each tensor and epsilon."""
    xs, table, rest = node.args[:count], node.args[count], node.args[count + 1 :]
    weights = [weight for weight in rest[:count] if weight is not None]
    eps, *unknown = rest[count:] or [1e-6]
    if unknown or not all(_table_fits(value(x), value(table)) for x in xs):
        return
    norms = weights[:1], weights[-1:]  # without a weight of its own, k takes q's
    for old in [node] if count == 1 else list(node.users):
        index = 0 if old is node else old.args[1]
        old.replace_all_uses_with(
            insert_formula(node, partial(_turned, eps), xs[index], table, *norms[index])
        )


def _table_fits(x: Tensor, table: Tensor) -> bool:
    """Whether the table has a 2 × 2 matrix for each pair of columns, and no spare tokens to cut off."""
    if table.dim() != x.dim() + 2 or not equal_shapes(
        (2 * table.shape[-3], *table.shape[-2:]), (x.shape[-1], 2, 2)
    ):
        return False
    sizes = zip(table.shape[:-3], x.shape, strict=False)
    return all(guard_or_false(size == 1) or guard_or_false(size == full) for size, full in sizes)


def _restore_rank(node: fx.Node) -> None:
    """On comfy-kitchen's weights, `F.linear` is traced as a product of matrices between two views."""
    source, linear = split(node.args)
    flat: Any = source.xs[0]
    outputs = list(node.users)
    views = [user for output in outputs for user in output.users]
    if len(views) != 1 or kind(views[0]) not in VIEWS or kind(flat) not in VIEWS or len(value(node)) != 1:
        return
    if not source.is_plain() or linear.x_scale is not None or linear.residual is not None:
        return
    x, result = flat.args[0], value(views[0])
    if equal_shapes(value(x).shape, (*result.shape[:-1], value(flat).shape[-1])):
        set_arguments(node, source._replace(xs=[x]), linear)
        node.meta["val"], outputs[0].meta["val"] = [result], result
        views[0].replace_all_uses_with(outputs[0])
