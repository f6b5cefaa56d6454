"""Replaying a model's calls with some layers simulated in INT8. Hooks do it, so the model is not changed."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from qtensor.backends.operands import ACTIVATION_MODES
from qtensor.layers import Layer, layer_input
from qtensor.layouts import Layout
from qtensor.tensor import QuantizedTensor

MAX_CALLS = 8  # evenly spaced, if `run` makes more
_SAMPLED_TOKENS = 512  # of each call, for a layer's own error


class Probe:
    """One layer. It quantizes the weight anew for each call, so that only one copy exists at a time."""

    def __init__(self, layer: Layer, layout: Layout) -> None:
        self.layer, self.layout = layer, layout
        self.tokens, self.energy = 0, 0.0
        self.squares = dict.fromkeys(ACTIVATION_MODES, 0.0)

    def errors(self) -> dict[str, float]:
        """The relative error of the layer's own output, by mode."""
        return {mode: (total / (self.energy or 1)) ** 0.5 for mode, total in self.squares.items()}

    def _differences(self, module: Any, x: Tensor, modes: Iterable[str]) -> tuple[Tensor, list[Tensor]]:
        if module.weight.is_meta:
            raise RuntimeError(
                f"the weight of {self.layer.name!r} is on the meta device; analyze before offloading"
            )
        w = (module.weight.t() if self.layer.transposed else module.weight).to(x.device, torch.float32)
        codes = partial(QuantizedTensor.from_qdata, *self.layout.quantize(w))
        with torch.autocast(x.device.type, enabled=False):
            exact = F.linear(x := x.float(), w)
            return exact, [
                F.linear(x, codes(replace(self.layout, activations=mode))) - exact for mode in modes
            ]

    def observe(self, module: nn.Module, x: Tensor, output: Tensor) -> Tensor:
        x = x.reshape(-1, x.shape[-1])
        exact, differences = self._differences(module, x[:: len(x) // _SAMPLED_TOKENS + 1], ACTIVATION_MODES)
        self.tokens += len(x)
        self.energy += exact.double().square().sum().item()
        for mode, difference in zip(ACTIVATION_MODES, differences, strict=True):
            self.squares[mode] += difference.double().square().sum().item()
        return output

    def disturb(self, mode: str, gain: float, module: nn.Module, x: Tensor, output: Tensor) -> Tensor:
        """The output with `gain` times the error that `mode` would give it."""
        return (output + gain * self._differences(module, x, [mode])[1][0]).to(output.dtype)


Hooks = dict[Probe, Callable[[nn.Module, Tensor, Tensor], Tensor]]


@contextmanager
def _hooked(hooks: Hooks) -> Iterator[None]:
    def call(hook: Any, module: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        return hook(module, layer_input(args, kwargs).to(output.device), output)

    handles = [
        module.register_forward_hook(partial(call, hook), with_kwargs=True)
        for probe, hook in hooks.items()
        for module in {owner.module for owner in probe.layer.owners if owner.kind != "embedding"}
    ]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


class Replay:
    """The calls that `run` made of the model, and their float results."""

    def __init__(self, model: nn.Module, run: Callable[[nn.Module], Any]) -> None:
        calls: list[Any] = []
        # Copies, since a call may edit its arguments, as it does a cache.
        with model.register_forward_pre_hook(
            lambda _, *call: calls.append(copy.deepcopy(call)), with_kwargs=True
        ):
            run(model)
        if not calls:
            raise ValueError("run(model) never called the model itself; analyze the module that it does call")
        self.model, self.calls = model, calls[:: -(-len(calls) // MAX_CALLS)]
        self.expected = self.outputs({})

    def outputs(self, hooks: Hooks) -> list[Tensor]:
        """The first float tensor that each call returns."""
        results = []
        with _hooked(hooks):
            for args, kwargs in map(copy.deepcopy, self.calls):
                leaves = tree_leaves(self.model(*args, **kwargs))
                floats = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]
                if not floats or not floats[0].dim():
                    raise ValueError(
                        "the model must return a float tensor first, and no loss; call it without labels"
                    )
                results.append(floats[0].float())
        return results

    def error(self, hooks: Hooks) -> float:
        """The relative error of the model's output, as the root mean square over the calls."""
        pairs = zip(self.outputs(hooks), self.expected, strict=True)
        squares = [
            ((got - expected).norm() / expected.norm().clamp(min=1e-30)).item() ** 2
            for got, expected in pairs
        ]
        return (sum(squares) / len(squares)) ** 0.5
