"""The one road to the kernels: a quantizer with a prologue, then a GEMM with an epilogue."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from qtensor.backends.operands import Codes, Epilogue, Prologue
from qtensor.backends.plan import Call, Outputs, Plan, Planned, substitute
from qtensor.backends.reference import floats
from qtensor.backends.scratch import row_chunks, scratch_limit, take
from qtensor.backends.selection import backend_of, schedule
from qtensor.ops.arguments import (
    INPUT_SCHEMA,
    LINEAR_SCHEMA,
    UNSCALED,
    Input,
    Linear,
    Shape,
    Weight,
    check_input,
    check_linear,
    split,
)
from qtensor.ops.library import define, define_planned
from qtensor.ops.products import FEW_ROWS, Products, gemm, has_packed_gemm


def _expanded(operands: Any, shape: Shape) -> Any:
    return substitute(operands, Tensor, lambda tensor: tensor.expand(shape))


def _prologue(source: Input, shape: Shape) -> Prologue:
    parts, eps, *factors = source.prologue()
    return Prologue(_expanded(parts, (*shape[:-1], -1)), eps, *_expanded(factors, shape))


def _chunks(plan: Plan, lead: Shape, operands: Any, row_bytes: int) -> Iterator[tuple[Any, slice]]:
    """Cut operands (*lead, ...) into chunks (B, T, ...) whose scratch, `row_bytes` a row, fits the limit.

    Yields each chunk with its place among the flattened rows.
    """
    for cut in range(1, len(lead)) or [0]:  # the axes before `cut` become B, and the others T
        with suppress(RuntimeError):
            grid = prod(lead[:cut]), prod(lead[cut:])
            operands, lead = _regrouped(operands, len(lead), grid), grid
            break
    else:  # no two strides describe every operand, so each chunk is copied
        tensors: list[Tensor] = []
        substitute(operands, Tensor, tensors.append)
        row_bytes += sum(prod(t.shape[len(lead) :]) * t.itemsize for t in tensors if not t.is_contiguous())
    plan.keep_scratch()
    for index, rows in row_chunks(lead, _chunk_rows(plan, prod(lead), row_bytes, plan.scratch_size)):
        plan.reuse_scratch()
        chunk = take(operands, index)
        if len(lead) > 2:
            chunk = _regrouped(
                substitute(chunk, Tensor, plan.contiguous), len(lead), (1, rows.stop - rows.start)
            )
        yield chunk, rows


def _regrouped(operands: Any, axes: int, grid: Shape) -> Any:
    """Views with `grid` in place of the first `axes` axes. `RuntimeError` if the strides do not allow it."""
    return substitute(operands, Tensor, lambda tensor: tensor.view(*grid, *tensor.shape[axes:]))


def _budget(plan: Plan) -> int:
    """The scratch for an op's buffers. The reference kernels keep half of the limit for their temporaries."""
    reference = any(backend_of(op, plan.card) == "reference" for op in ("quantize", "gemm"))
    return scratch_limit() // (1 + reference)


def _chunk_rows(plan: Plan, M: int, row_bytes: int, taken: int) -> int:
    """How many of the M rows to take at a time."""
    rows = max(_budget(plan) - taken, 0) // max(row_bytes, 1)
    # Prefer whole waves: these rows of 128-row tiles, times any multiple of four columns, fill all SMs.
    wave = 128 * max(plan.card.processors // 4, 1)
    return M if rows >= M else rows // wave * wave or rows // 128 * 128 or rows


def _code_outputs(source: Input, shape: Shape) -> Outputs:
    return list(zip(source.code_shapes(shape), (source.code_dtype, torch.float32), strict=True))


def _quantize_outputs(*args: Any) -> Outputs:
    source = Input._make(args)
    return _code_outputs(source, check_input(source))


def _build_quantize(plan: Plan, outs: list[Tensor], *args: Any) -> None:
    source = Input._make(args)
    if not prod(shape := source.shape()):
        return plan.add([Call(Tensor.fill_, (outs[1], 1))])
    codes = _regrouped(Codes(*outs), len(shape) - 1, (prod(shape[:-1]),))
    for prologue, rows in _chunks(plan, shape[:-1], _prologue(source, shape), 0):
        schedule(plan, "quantize", prologue, source.group_size, take(codes, rows))


def _ready_codes(source: Input, linear: Linear, shape: Shape) -> Codes | None:
    """The codes, if no quantizer has to run: the input was prepared, or would only be copied."""
    x = source.xs[0]
    if linear.x_scale is not None:
        return _expanded(Codes(x, linear.x_scale), (*shape[:-1], -1, -1))
    qdata, scale = source.code_shapes(shape)
    unchanged = source.is_plain() and source.group_size == 1 and not scale[-1] and x.dtype == source.dtype
    if unchanged and x.shape == shape and x.is_contiguous():
        return Codes(x.view(qdata), x.view(qdata)[..., :0])
    return None


def _routes(
    plan: Plan, weights: list[Weight], multiply: Any, activations: str, M: int, row_bytes: int
) -> list[Products]:
    """How to multiply M rows. A second way, for other numbers of rows, only has its kernels compiled."""
    # Decoded weights get what the input leaves of the scratch, and if both are large, a little over half.
    memory = max(_budget(plan) - M * row_bytes, _budget(plan) * 5 // 8)
    if not has_packed_gemm(plan, weights, activations):
        return [Products(plan, weights, multiply, memory)]
    few = M * (2 if activations == "two_pass" else 1) <= FEW_ROWS
    routes = zip((plan, plan.rehearsal()), (None, memory) if few else (memory, None), strict=True)
    return [Products(each, weights, multiply, memory) for each, memory in routes]


def _linear_outputs(*args: Any) -> Outputs:
    source, linear = split(args)
    shape, dtype = check_linear(source, linear)
    return [((*shape[:-1], weight.qdata.shape[0]), dtype) for weight in linear.projections()]


def _build_linear(plan: Plan, outs: list[Tensor], *args: Any) -> None:
    """Compute into `outs`, in chunks of rows that keep the quantized input within the scratch limit."""
    source, linear = split(args)
    weights = linear.projections()
    if not any(out.numel() for out in outs):
        return
    lead, K = outs[0].shape[:-1], weights[0].qdata.shape[1]
    if K == 0:
        raise ValueError("a quantized linear needs at least one input column, got 0")
    multiply: Any = gemm
    large = linear.x_scale is None and floats.is_faster(plan.card, source.dtype, prod(lead))
    if large and backend_of("gemm", plan.card) == "reference":
        multiply = partial(floats.schedule, group_size=source.group_size)
        source = source._replace(group_size=1, activations=UNSCALED)
    matrices = [out.view(prod(lead), out.shape[-1]) for out in outs]
    epilogue = _expanded(Epilogue(linear.residual, linear.residual_scale), outs[0].shape)
    ready = _ready_codes(source, linear, (*lead, K))
    row_bytes = sum(4 * weight.up.shape[1] for weight in weights if weight.up is not None)
    if not ready or not all(tensor.is_contiguous() for tensor in ready):
        row_bytes += sum(prod(shape) * dtype.itemsize for shape, dtype in _code_outputs(source, (K,)))
    operands = ready or _prologue(source, (*lead, K)), epilogue
    products, *rehearsals = _routes(plan, weights, multiply, source.activations, prod(lead), row_bytes)
    for (inputs, epilogue), rows in _chunks(plan, lead, operands, row_bytes):
        M = rows.stop - rows.start
        if ready:
            codes = _regrouped(substitute(inputs, Tensor, plan.contiguous), 2, (M,))
        else:
            codes = Codes(*(plan.scratch(*output) for output in _code_outputs(source, (M, K))))
            schedule(plan, "quantize", inputs, source.group_size, codes)
        for route in [products] if rows.start else [products, *rehearsals]:
            route.add(codes, epilogue, take(matrices, rows))


def _check_out(out: Tensor, *args: Any) -> None:
    ((shape, dtype),) = _linear_outputs(*args)
    expected = shape, dtype, args[0][0].device
    if (got := (tuple(out.shape), out.dtype, out.device)) != expected:
        raise RuntimeError(f"out must have the shape, dtype and device {expected}, got {got}")


def _into_outputs(out: Tensor, in_place: bool, *args: Any) -> Outputs:
    _check_out(out, *args)
    return []


def _build_into(plan: Plan, _: list[Tensor], out: Tensor, in_place: bool, *args: Any) -> None:
    source, rest = split(args)
    _build_linear(plan, [out], *source, *(rest._replace(residual=out) if in_place else rest))


_linear_into = Planned(_into_outputs, _build_into)


def _linear_out(out: Tensor, *args: Any) -> None:
    """The kernels write straight into `out` if it is a matrix that they read only as the residual."""
    source, rest = split(args)
    in_place = rest.residual is not None and rest.residual.dtype == out.dtype and rest.residual.is_set_to(out)
    read = [*source.tensors(), *rest.weights, rest.x_scale, rest.residual_scale]
    read.append(None if in_place else rest.residual)
    storage = out.untyped_storage().data_ptr()
    shared = any(tensor is not None and tensor.untyped_storage().data_ptr() == storage for tensor in read)
    if shared or not _is_matrix(out):
        _check_out(out, *args)
        out.copy_(linear(*args)[0])
    else:
        _linear_into(out, in_place, *args)
    torch.autograd.graph.increment_version(out)


def _is_matrix(out: Tensor) -> bool:
    """Whether `out` is a matrix: a range of columns of a contiguous tensor, or the transpose of one."""
    if out.is_contiguous() or (out.dim() == 2 and out.t().is_contiguous()):
        return True
    sizes, strides = out.shape, out.stride()
    nested = all(strides[i] == strides[i + 1] * sizes[i + 1] for i in range(out.dim() - 2))
    return out.dim() > 1 and strides[-1] == 1 and strides[-2] >= sizes[-1] and nested


quantize_rows = define_planned(
    f"quantize_rows({INPUT_SCHEMA}) -> Tensor[]", _quantize_outputs, _build_quantize
)
linear = define_planned(f"linear({LINEAR_SCHEMA}) -> Tensor[]", _linear_outputs, _build_linear)
linear_out = define(f"linear_out(Tensor(a!) out, {LINEAR_SCHEMA}) -> ()", _linear_out, _check_out)
