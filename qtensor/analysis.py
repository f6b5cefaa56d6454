"""Measuring what INT8 does to each layer on real inputs, and choosing a mode for each."""

import glob
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qtensor.backends.operands import ACTIVATION_MODES
from qtensor.layers import Layer, Patterns, choose_layouts, find_layers
from qtensor.layouts import ConvRot, Layout
from qtensor.report import format_table
from qtensor.tensor import QuantizedTensor

_SAMPLED_TOKENS = 512  # of each call, evenly spaced
_WORST = 10


class Rules(dict[str, Layout | None]):
    """`rules` for `quantize_`. `errors[layer][mode]` holds the measurements, in the model's order."""

    errors: dict[str, dict[str, float]]


def analyze(
    model: nn.Module,
    run: Callable[[nn.Module], Any],
    budget: float = 0.02,
    layout: Layout = ConvRot(),
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    plot: str | PathLike[str] | None = None,
) -> Rules:
    """Give each layer the cheapest `activations` that keeps its error within `budget`, or leave it float.

    `run(model)` makes a few real calls of the float model, which is not changed. A layer's error is the root
    mean square, over tokens, of its output's relative error. The worst layers are printed, and `plot` names
    an image file for the error of every layer, which needs matplotlib.
    """
    if not budget > 0:
        raise ValueError(f"budget is a relative error, such as 0.02, got {budget}")
    layers = find_layers(model)
    choices = choose_layouts(model, layers, layout, include, exclude, {}, False)
    pairs = zip(layers, choices, strict=True)
    meters = [_Meter(layer, choice) for layer, choice in pairs if isinstance(choice, Layout)]
    hooks = [hook for meter in meters for hook in meter.attach()]
    try:
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            run(model)
    finally:
        for hook in hooks:
            hook.remove()

    rules = Rules()
    rules.errors = {meter.layer.name: meter.errors() for meter in meters if meter.tokens}
    if not rules.errors:
        raise ValueError(
            "run(model) called no float layer that quantize_ would take; analyze before quantizing"
        )
    modes = {
        name: next((m for m in errors if errors[m] <= budget), None) for name, errors in rules.errors.items()
    }
    for name, mode in modes.items():
        if mode != layout.activations:
            rules[glob.escape(name)] = replace(layout, activations=mode) if mode else None
    print(_summary(rules.errors, modes, unreached=len(meters) - len(modes)))
    if plot is not None:
        _draw(rules.errors, budget, plot)
    return rules


class _Meter:
    """Sums one layer's squared errors. It quantizes the weight for each call, to hold one at a time."""

    def __init__(self, layer: Layer, layout: Layout) -> None:
        self.layer, self.layout = layer, layout
        self.tokens = 0
        self.sums = dict.fromkeys(ACTIVATION_MODES, 0.0)

    def attach(self) -> list[Any]:
        modules = {owner.module for owner in self.layer.owners if owner.kind != "embedding"}
        return [module.register_forward_hook(self.measure, with_kwargs=True) for module in modules]

    def measure(
        self, module: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor], output: Tensor
    ) -> None:
        x = args[0] if args else next(iter(kwargs.values()))
        x = x.reshape(-1, x.shape[-1])
        x = x[:: max(-(-len(x) // _SAMPLED_TOKENS), 1)].to(output.device, torch.float32)
        if module.weight.is_meta:
            raise RuntimeError(
                f"the weight of {self.layer.name!r} is on the meta device; analyze before offloading"
            )
        w = (module.weight.t() if self.layer.transposed else module.weight).to(x)
        with torch.autocast(x.device.type, enabled=False):
            exact = F.linear(x, w)
            energy = exact.square().sum(-1)
            x, exact, energy = (t[energy != 0] for t in (x, exact, energy))
            codes = partial(QuantizedTensor.from_qdata, *self.layout.quantize(w))
            for mode in self.sums:
                y = F.linear(x, codes(replace(self.layout, activations=mode)))
                self.sums[mode] += ((y - exact).square().sum(-1) / energy).sum().item()
        self.tokens += len(x)

    def errors(self) -> dict[str, float]:
        return {mode: (total / self.tokens) ** 0.5 for mode, total in self.sums.items()}


def _summary(errors: dict[str, dict[str, float]], modes: dict[str, str | None], unreached: int) -> str:
    worst = sorted(errors, key=lambda name: -errors[name]["row"])[:_WORST]
    rows: list[tuple[str, ...]] = [("layer", *ACTIVATION_MODES, "chosen", "")]
    for name in worst:
        share = errors[name]["row"] / (errors[worst[0]]["row"] or 1)
        bar = "#" * round(30 * share) if share <= 1 else ""
        rows.append((name, *(f"{e:.2%}" for e in errors[name].values()), modes[name] or "unquantized", bar))
    chosen = list(modes.values())
    counts = [
        f"{chosen.count(mode)} {mode or 'unquantized'}"
        for mode in (*ACTIVATION_MODES, None)
        if mode in chosen
    ]
    notes = [f"{unreached} never called, so left at the default"] if unreached else []
    return f"{format_table(rows)}\nLayers: {', '.join(counts + notes)}"


def _draw(errors: dict[str, dict[str, float]], budget: float, path: str | PathLike[str]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.5), layout="constrained")
    axes = figure.subplots()
    for mode in ACTIVATION_MODES:
        axes.plot([100 * layer[mode] for layer in errors.values()], ".", label=mode)
    axes.axhline(100 * budget, color="gray", linestyle="--", label="budget")
    axes.set(xlabel="layer, in the model's order", ylabel="output error (%)", ylim=(0, None))
    axes.legend(ncols=5)
    figure.savefig(path)
