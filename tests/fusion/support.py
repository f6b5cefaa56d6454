"""Compiling with the pass, and reading what it made of each layer."""

import torch
from torch._inductor import config

from qtensor import ops
from qtensor.fusion import inductor
from qtensor.ops.arguments import split


def describe(node):
    """Such as "layer_norm scale shift > 3", or "none > 1 gate residual"."""
    source, linear = split(node.args)
    before = {"weight": source.norm_weight, "scale": source.mod_scale, "shift": source.mod_shift}
    after = {"gate": linear.residual_scale, "residual": linear.residual}
    words = [source.acts, *(k for k, v in before.items() if v), ">", str(len(linear.projections()))]
    return " ".join(words + [k for k, v in after.items() if v])


def spy_on_fusion(monkeypatch):
    """A list that receives, for each graph that Inductor compiles, the descriptions of its layers."""
    graphs, fuse = [], inductor.fuse

    def spy(graph, patterns):
        fuse(graph, patterns)
        graphs.append([describe(node) for node in graph.find_nodes(op="call_function", target=ops.linear)])

    torch.compiler.reset()
    monkeypatch.setattr(inductor, "fuse", spy)
    monkeypatch.setattr(config, "fx_graph_cache", False)
    monkeypatch.setattr(torch._functorch.config, "enable_autograd_cache", False)
    return graphs


def passes_only(module, example_inputs):
    """A backend with Inductor's decompositions and graph passes, which then interprets the graph.

    It leaves out generating C++, which takes most of the time.
    """
    from torch._dynamo.backends.common import aot_autograd
    from torch._inductor.decomposition import select_decomp_table

    def run_pass(graph_module, _):
        config.post_grad_custom_pre_pass(graph_module.graph)
        graph_module.recompile()
        return torch._functorch.aot_autograd.make_boxed_func(graph_module)

    return aot_autograd(fw_compiler=run_pass, decompositions=select_decomp_table())(module, example_inputs)
