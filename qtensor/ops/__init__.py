"""The custom ops, `torch.ops.qtensor.*`. They take plain tensors and check them once, for every backend."""

from qtensor.backends.packing import Packed
from qtensor.ops.arguments import DTYPES, Input, Linear, Weight
from qtensor.ops.attention import op as attention_op
from qtensor.ops.forward import linear, linear_out, quantize_rows
from qtensor.ops.fused_attention import op as fused_attention_op
from qtensor.ops.gradients import linear_with_grad
from qtensor.ops.grouped import grouped_linear
from qtensor.ops.packed import pack, unpack
from qtensor.ops.rotary import rotary
from qtensor.ops.weights import dequantize, dequantize_blocks, embedding, quantize

__all__ = [
    "DTYPES",
    "Input",
    "Linear",
    "Packed",
    "Weight",
    "attention_op",
    "dequantize",
    "dequantize_blocks",
    "embedding",
    "fused_attention_op",
    "grouped_linear",
    "linear",
    "linear_out",
    "linear_with_grad",
    "pack",
    "quantize",
    "quantize_rows",
    "rotary",
    "unpack",
]
