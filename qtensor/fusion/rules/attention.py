"""The norm, rotary embedding and `cat` of q, and the `cat` of v, move into 8-bit attention's quantizers.

Those of k, and a norm across heads, go to the rotary op: see `backends/triton/attention/queries.py`.
"""

import operator
from typing import Any

import torch
from torch import fx

from qtensor import ops
from qtensor.fusion.graph import has_dense_rows, insert
from qtensor.fusion.heads import SWAP, fix_head_counts, match_heads, plain
from qtensor.fusion.patterns import is_private

aten = torch.ops.aten


def apply(graph: fx.Graph) -> None:
    fix_head_counts(graph)
    for node in graph.find_nodes(op="call_function", target=ops.attention_op):
        _fold(node)


def _fold(node: Any) -> None:
    inputs = node.args[:3]
    recipes = [match_heads(x, "BHTD") if is_private({x}, {node}) else None for x in inputs]
    if (values := recipes[2]) and (values.rotations() or values.runs[0].norm[0] != "none"):
        recipes[2] = None
    with node.graph.inserting_before(node):
        for i, recipe in enumerate(recipes[:2]):
            if recipe and (i == 1 or recipe.runs[0].norm[0] == "across_heads"):
                made = insert(
                    operator.getitem, insert(ops.rotary, *recipe.insert(inputs[i], "BHTD"), False), 0
                )
                node.update_arg(i, insert(aten.permute.default, made, SWAP))
                recipes[i] = None
        if recipes[0] or recipes[2]:
            q, v = ((recipes[i] or plain(node.args[i], "BHTD")).insert(inputs[i], "BHTD") for i in (0, 2))
            tensors = [_dense(x) if i % 4 > 1 else x for i, x in enumerate(q[0])]
            args = tensors, *q[1:], node.args[1], v[0][::4], *node.args[3:]
            node.replace_all_uses_with(insert(ops.fused_attention_op, *args))


def _dense(table: Any) -> Any:
    """Every head reads the tables, so those with gaps between their entries are worth a copy."""
    return table if table is None or has_dense_rows(table) else insert(aten.clone.default, table)
