import pytest
import torch
from torch._inductor import config

from qtensor import ops
from qtensor.fusion import rewrite
from qtensor.fusion.rules import rotary
from qtensor.ops.arguments import split


def describe(node):
    """Such as "layer_norm scale shift > 3", or "none > 1 gate residual"."""
    source, linear = split(node.args)
    before = {"weight": source.norm_weight, "scale": source.mod_scale, "shift": source.mod_shift}
    after = {"gate": linear.residual_scale, "residual": linear.residual}
    words = [source.acts, *(k for k, v in before.items() if v), ">", str(len(linear.projections()))]
    return " ".join(words + [k for k, v in after.items() if v])


def describe_heads(tensors, norm, eps, rotation):
    """Such as "per_head pairs 2", with the number of runs of tokens."""
    return f"{norm} {rotation} {len(tensors) // 4}"


@pytest.fixture
def graphs(monkeypatch):
    """A list that receives, for each graph that the pass runs on, the descriptions of its layers."""
    graphs, fuse = [], rewrite.fuse

    def spy(graph):
        fuse(graph)
        layers, turns = (graph.find_nodes(op="call_function", target=op) for op in (ops.linear, ops.rotary))
        graphs.append([*map(describe, layers), *(describe_heads(*node.args[:4]) for node in turns)])
        for node in graph.find_nodes(op="call_function", target=ops.fused_attention_op):
            graphs[-1].append(f"attention of {describe_heads(*node.args[:4])}, {len(node.args[5])}")

    torch.compiler.reset()
    monkeypatch.setattr(rewrite, "fuse", spy)
    monkeypatch.setattr(rotary, "DEVICES", ("cpu", "cuda"))
    with config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        yield graphs
