"""`linear` with gradients for everything but the weights. Rounding counts as the identity.

It is an op of its own because an autograd kernel on `linear` would tax every call that needs none.
"""

from math import lcm
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from qtensor.backends.formulas import activate, project
from qtensor.backends.operands import Epilogue
from qtensor.backends.packing import Packed
from qtensor.backends.plan import card_of
from qtensor.backends.scratch import scratch_limit
from qtensor.backends.selection import backend_of
from qtensor.compat.dispatcher import transformed
from qtensor.ops.arguments import LINEAR_SCHEMA, Input, Linear, Weight, check_linear, split
from qtensor.ops.forward import linear
from qtensor.ops.library import LIBRARY, define
from qtensor.ops.packed import unpack
from qtensor.ops.weights import dequantize, dequantize_blocks


def _weight_as_floats(weight: Weight, dtype: torch.dtype, group_size: int) -> Tensor:
    """For the rare derivatives that PyTorch has to work out itself: forward mode and higher orders."""
    w = dequantize_blocks(unpack(weight.qdata), weight.scale, dtype, group_size)
    if weight.up is None or weight.down is None or weight.down_scale is None:
        return w
    return w + weight.up.to(dtype) @ dequantize_blocks(weight.down, weight.down_scale, dtype, group_size)


def _has_few_rows(grad: Tensor, N: int, K: int) -> bool:
    """Whether the split-K kernels take `grad · W`, and beat dequantizing the weight."""
    fits = grad.itemsize == 2 and 0 < grad.numel() <= 64 * N and N * K >= 2**21 and (N | K) % 16 == 0
    return (
        fits and isinstance((card := card_of(grad.device)).arch, int) and backend_of("gemm", card) == "triton"
    )


def _few_rows_gradient(grad: Tensor, qdata: Tensor, scale: Tensor, group_size: int) -> Tensor:
    """A weight-only product with the transposed codes, between their scales and their rotation."""
    one = scale.new_ones(1, 1)
    source = Input([grad], "none", scale.reshape(-1), 0.0, None, None, 1, "float", grad.dtype)
    (rotated,) = linear(*source, None, Weight(qdata.t(), one).flat(), None, None)
    return dequantize(rotated, one[0], grad.dtype, group_size)


def _input_gradient(grad: Tensor, qdata: Tensor, scale: Tensor, group_size: int) -> Tensor:
    """`grad · W`, dequantizing as many columns at a time as the scratch limit allows."""
    N, K = qdata.shape
    block = K // scale.shape[1] if scale.dim() == 2 and scale.shape[1] > 1 else 0
    if not block and _has_few_rows(grad, N, K):
        return _few_rows_gradient(grad, qdata, scale, group_size)
    step = lcm(group_size, block or 1, 16)
    width = max(scratch_limit() // max(N * grad.itemsize, 1) // step, 1) * step
    rows = grad.reshape(grad.shape[:-1].numel(), N)
    out = grad.new_empty(len(rows), K)
    for k in range(0, K, width):
        scales = scale[:, k // block : (k + width) // block] if block else scale
        w = dequantize_blocks(qdata[:, k : k + width], scales, grad.dtype, group_size)
        torch.mm(rows, w, out=out[:, k : k + width])
        del w
    return out.view(*grad.shape[:-1], K)


input_gradient = define(
    "input_gradient(Tensor grad, Tensor qdata, Tensor scale, int group_size) -> Tensor",
    _input_gradient,
    lambda grad, qdata, *_: grad.new_empty(*grad.shape[:-1], qdata.shape[1]),
)


def _packed_gradient(grad: Tensor, scale: Tensor, group_size: int, *parts: Any) -> Tensor:
    """The same for `Packed` codes. They are cut by rows, so the strips' products are summed, in fp32."""
    packed = Packed(*parts)
    N, K = packed.shape
    height, scale = max(scratch_limit() // (K * (1 + grad.itemsize)), 1), scale.expand(N, -1)

    def product(rows: slice) -> Tensor:
        return _input_gradient(grad[..., rows], unpack(packed.rows(rows)), scale[rows], group_size)

    total = product(slice(0, height))
    for n in range(height, N, height):
        total = total.float().add_(product(slice(n, n + height)))
    return total.to(grad.dtype)


packed_gradient = define(
    "packed_gradient(Tensor grad, Tensor scale, int group_size, Tensor qdata, Tensor block_scale, "
    "Tensor? codebook) -> Tensor",
    _packed_gradient,
    lambda grad, _, __, *parts: grad.new_empty(*grad.shape[:-1], Packed(*parts).shape[1]),
)


def through_weight(grad: Tensor, weight: Weight, group_size: int) -> Tensor:
    """`grad · W`, adapter included."""
    if torch.is_grad_enabled() and grad.requires_grad:
        return grad @ _weight_as_floats(weight, grad.dtype, group_size)
    if isinstance(weight.qdata, Packed):
        result = packed_gradient(grad, torch.atleast_2d(weight.scale), group_size, *weight.qdata)
    else:
        result = input_gradient(grad, weight.qdata, weight.scale, group_size)
    if weight.up is None:
        return result
    return result + input_gradient(
        grad @ weight.up.to(grad.dtype), weight.down, weight.down_scale, group_size
    )


def _through_prologue(source: Input, grad: Tensor) -> Input:
    """The gradient of each tensor in `source`, in its place."""
    if source.is_plain():
        return source._replace(xs=[grad])
    create_graph = torch.is_grad_enabled()

    def variable(t: Tensor) -> Tensor:
        return t.view_as(t) if create_graph and t.requires_grad else t.detach().requires_grad_()

    with torch.enable_grad():
        leaves, spec = tree_flatten(tree_map_only(Tensor, variable, source))
        x = activate(tree_unflatten(leaves, spec).prologue())
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    grads = iter(
        torch.autograd.grad(x, tensors, grad.sum_to_size(x.shape).float(), create_graph=create_graph)
    )
    return tree_unflatten([next(grads) if isinstance(leaf, Tensor) else None for leaf in leaves], spec)


class _Linear(torch.autograd.Function):
    """Takes the op's arguments flattened. Autograd sums and casts each gradient to fit its operand."""

    @staticmethod
    def forward(ctx: Any, spec: Any, *leaves: Any) -> tuple[Tensor, ...]:
        source, rest = tree_unflatten(leaves, spec)
        ctx.spec = spec
        # Without a prologue or a gate, backward does not need the input, so it is not kept.
        kept = source._replace(xs=[None]) if source.is_plain() and rest.residual_scale is None else source
        saved = tree_flatten((kept, rest._replace(residual=None)))[0]
        # Autograd refuses to save inference tensors, which a model quantized under inference_mode is made of.
        tracked = [isinstance(leaf, Tensor) and not leaf.is_inference() for leaf in saved]
        ctx.settings = [None if track else leaf for leaf, track in zip(saved, tracked, strict=True)]
        ctx.save_for_backward(*(leaf if track else None for leaf, track in zip(saved, tracked, strict=True)))
        return tuple(linear(*source, *rest))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        leaves = [s if t is None else t for t, s in zip(ctx.saved_tensors, ctx.settings, strict=True)]
        source, rest = tree_unflatten(leaves, ctx.spec)
        needs_source, needs = tree_unflatten(ctx.needs_input_grad[1:], ctx.spec)
        grad_residual, grad_scale = grads[0], None
        if needs.residual_scale:  # its gradient is the layer's own output, which is computed again
            grad_scale = grads[0] * linear_with_grad(*source, *rest._replace(residual_scale=None))[0]
        if rest.residual_scale is not None:
            grads = (grads[0] * rest.residual_scale,)
        if any(tree_flatten(needs_source)[0]):
            pairs = zip(grads, rest.projections(), strict=True)
            first, *others = (through_weight(g.to(source.dtype), w, source.group_size) for g, w in pairs)
            source = _through_prologue(source, sum(others, first))
        # Of a weight's fields only the bias can need a gradient, so the others may hold anything.
        pairs = zip(grads, rest.projections(), strict=True)
        biases = [slot for grad, weight in pairs for slot in weight._replace(bias=grad).flat()]
        result = tree_flatten((source, Linear(None, biases, grad_residual, grad_scale)))[0]
        return None, *(
            g if needed else None for g, needed in zip(result, ctx.needs_input_grad[1:], strict=True)
        )


def _linear_with_grad(*args: Any) -> list[Tensor]:
    source, rest = split(args)
    frozen = (t for w in rest.projections() for t in (w.scale, w.down_scale, w.up))
    if any(t is not None and t.requires_grad for t in frozen):
        raise RuntimeError("a quantized weight is frozen, but its scale or adapter requires a gradient")
    if transformed():
        if rest.x_scale is not None:
            raise NotImplementedError("for a forward derivative, prepare the input inside the same transform")
        check_linear(source, rest)
        x, ending = activate(source.prologue()).to(source.dtype), Epilogue(rest.residual, rest.residual_scale)
        return [
            project(x, _weight_as_floats(weight, x.dtype, source.group_size), weight.bias, ending)
            for weight in rest.projections()
        ]
    leaves, spec = tree_flatten((source, rest))
    return list(_Linear.apply(spec, *leaves))


LIBRARY.define(f"linear_with_grad({LINEAR_SCHEMA}) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag,))
LIBRARY.impl("linear_with_grad", _linear_with_grad, "CompositeImplicitAutograd")
linear_with_grad = torch.ops.qtensor.linear_with_grad.default
