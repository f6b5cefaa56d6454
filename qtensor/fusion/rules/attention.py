"""The norm, rotary embedding and `cat` of q, and the `cat` of v, move into 8-bit attention's quantizers.

Those of k, and a norm across heads, go to the rotary op: see `backends/triton/attention/queries.py`.
"""

import operator
from typing import Any

import torch
from torch import fx

from qtensor import ops
from qtensor.fusion.graph import has_dense_rows, insert
from qtensor.fusion.heads import SWAP, Recipe, fix_head_counts, match_heads, plain
from qtensor.fusion.patterns import is_private

aten = torch.ops.aten


def apply(graph: fx.Graph) -> None:
    fix_head_counts(graph)
    for node in graph.find_nodes(op="call_function", target=ops.attention_op):
        _fold(node)


def _fold(node: Any) -> None:
    q, k, v = node.args[:3]
    queries, keys, values = (match_heads(x, "BHTD") if is_private({x}, {node}) else None for x in (q, k, v))
    if values and (values.rotations() or values.runs[0].norm[0] != "none"):
        values = None
    with node.graph.inserting_before(node):
        if queries and queries.runs[0].norm[0] == "across_heads":
            node.update_arg(0, _by_rotary_op(queries, q))
            queries = None
        if keys:
            node.update_arg(1, _by_rotary_op(keys, k))
        if queries or values:
            tensors, *style = (queries or plain(node.args[0], "BHTD")).insert(q, "BHTD")
            runs_of_v = (values or plain(v, "BHTD")).insert(v, "BHTD")[0][::4]
            tensors = [_dense(x) if i % 4 > 1 else x for i, x in enumerate(tensors)]
            args = tensors, *style, node.args[1], runs_of_v, *node.args[3:]
            node.replace_all_uses_with(insert(ops.fused_attention_op, *args))


def _by_rotary_op(recipe: Recipe, like: fx.Node) -> fx.Node:
    made = insert(operator.getitem, insert(ops.rotary, *recipe.insert(like, "BHTD"), False), 0)
    return insert(aten.permute.default, made, SWAP)


def _dense(table: Any) -> Any:
    """Every head reads the tables, so those with gaps between their entries are worth a copy."""
    return table if table is None or has_dense_rows(table) else insert(aten.clone.default, table)
