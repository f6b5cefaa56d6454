"""Finding a model's layers, and choosing which to quantize."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import Tensor, nn

from qtensor.layouts import Layout
from qtensor.tensor import QuantizedTensor

Patterns = str | Iterable[str] | None
MIN_SIDE = 32


class Owner(NamedTuple):
    """A module that holds a weight."""

    name: str
    module: nn.Module
    attribute: str

    @property
    def kind(self) -> str | None:
        """ "linear", "conv1d" (GPT-2's transposed linear), "embedding", or None for any other use."""
        if self.attribute != "weight":
            return None
        if isinstance(self.module, nn.Linear):
            return "linear"
        if isinstance(self.module, nn.Embedding):
            return "embedding" if self.module.max_norm is None else None
        return "conv1d" if type(self.module).__name__ == "Conv1D" else None


@dataclass
class Layer:
    """One weight, with every module that shares it."""

    owners: list[Owner]

    @property
    def name(self) -> str:
        return self.owners[0].name

    @property
    def weight(self) -> Tensor:
        return getattr(self.owners[0].module, self.owners[0].attribute)

    @property
    def transposed(self) -> bool:
        return self.owners[0].kind == "conv1d"

    def set_weight(self, value: Tensor) -> None:
        parameter = nn.Parameter(value, requires_grad=False)
        for owner in self.owners:
            setattr(owner.module, owner.attribute, parameter)


def find_layers(model: nn.Module, every_quantized: bool = False) -> list[Layer]:
    """The weights of linear layers and embeddings; with `every_quantized`, any other INT8 parameter too."""
    layers: dict[int, Layer] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        for attribute, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            layers.setdefault(id(parameter), Layer([])).owners.append(Owner(name, module, attribute))
    return [
        layer
        for layer in layers.values()
        if any(owner.kind for owner in layer.owners)
        or (every_quantized and isinstance(layer.weight, QuantizedTensor))
    ]


def layer_input(args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> Tensor:
    """In a forward hook, the layer's one input, however it was passed."""
    return args[0] if args else next(iter(kwargs.values()))


def checked_patterns(patterns: Patterns, names: Iterable[str], argument: str) -> list[str]:
    """The patterns as a list. One that matches none of `names` is a `ValueError`."""
    result = [patterns] if isinstance(patterns, str) else list(patterns or ())
    names = list(names)
    for pattern in result:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise ValueError(
                f"{argument} pattern {pattern!r} matches no layer; layers are named like {names[:3]}"
            )
    return result


def choose_layouts(
    model: nn.Module,
    layers: list[Layer],
    layout: Layout,
    include: Patterns,
    exclude: Patterns,
    rules: Mapping[str, Layout | None],
    embeddings: bool,
) -> list[Layout | str]:
    """For each layer, its resolved layout or the reason to leave it as it is."""
    for value in (layout, *(rule for rule in rules.values() if rule is not None)):
        if not isinstance(value, Layout):
            raise TypeError(f"expected a layout such as ConvRot() or TensorWiseINT8(), got {value!r}")
    names = [owner.name for layer in layers for owner in layer.owners]
    included = None if include is None else checked_patterns(include, names, "include")
    excluded = checked_patterns(exclude, names, "exclude")
    checked_patterns(rules, names, "rules")
    defaults = _Defaults(model, embeddings)

    def choose(layer: Layer) -> Layout | str:
        def matching(patterns: Iterable[str]) -> list[str]:
            return [p for p in patterns if any(fnmatchcase(owner.name, p) for owner in layer.owners)]

        if reason := _obstacle(layer):
            return reason
        if matching(excluded):
            return "excluded"
        if included is not None and not matching(included):
            return "not included"
        if included is None and (reason := defaults.reason_to_skip(layer)):
            return reason
        chosen = next((rules[pattern] for pattern in matching(rules)), layout)
        try:
            return chosen.resolve(layer.weight.shape[not layer.transposed]) if chosen else "float by rule"
        except ValueError as error:
            raise ValueError(f"layer {layer.name!r}: {error}") from error

    return [choose(layer) for layer in layers]


def _obstacle(layer: Layer) -> str | None:
    """Why the layer cannot be quantized, whatever the caller asks."""
    weight = layer.weight
    if isinstance(weight, QuantizedTensor):
        return "already quantized"
    if type(weight) is not nn.Parameter or not weight.is_floating_point() or weight.itemsize < 2:
        return f"the weight is a {type(weight).__name__} of {weight.dtype}"
    if weight.dim() != 2 or weight.numel() == 0:
        return "the weight is no matrix"
    if any(owner.kind is None or (owner.kind == "conv1d") != layer.transposed for owner in layer.owners):
        return "shared with another kind of module"
    return None


class _Defaults:
    """The choice of layers when the caller gives no `include`."""

    def __init__(self, model: nn.Module, embeddings: bool) -> None:
        self.embeddings = embeddings
        self.kept = _declared(model, "_keep_in_fp32_modules")
        classes = _declared(model, "_repeated_blocks") or _declared(model, "_no_split_modules")
        modules = model.named_modules(remove_duplicate=False)
        self.blocks = tuple(f"{name}." if name else "" for name, m in modules if type(m).__name__ in classes)

    def reason_to_skip(self, layer: Layer) -> str | None:
        if min(layer.weight.shape) < MIN_SIDE:
            return f"a side is under {MIN_SIDE}"
        if any(f".{kept}." in f".{owner.name}." for owner in layer.owners for kept in self.kept):
            return "the model keeps it in fp32"
        if any(owner.kind == "embedding" for owner in layer.owners):
            return None if self.embeddings else "embedding"
        if self.blocks and not all(owner.name.startswith(self.blocks) for owner in layer.owners):
            return "outside the repeated blocks"
        return None


def _declared(model: nn.Module, attribute: str) -> set[str]:
    """The names that the model, or any model inside it, lists under `attribute`."""
    return {name for module in model.modules() for name in getattr(module, attribute, None) or ()}
