"""What every layout shares."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from qtensor import ops
from qtensor.layouts.helpers import FusedHelpers
from qtensor.ops.arguments import check_activations


@dataclass(frozen=True)
class Layout(FusedHelpers):
    """What the codes and scales of a weight (..., K) mean. The defaults describe one scale for each row.

    `activations` is how a layer takes its input: "row", "block", "two_pass" or "float".
    """

    activations: str = field(default="row", kw_only=True)

    def __post_init__(self) -> None:
        check_activations(self.activations)

    @property
    def rotation(self) -> int:
        """How many columns are rotated together; 1 for none."""
        return 1

    @property
    def column_unit(self) -> int:
        """Columns can be cut apart at multiples of this and keep their codes."""
        return self.rotation

    def resolve(self, K: int) -> "Layout":
        """The layout for K columns, with every choice made. `ValueError` if it cannot hold them."""
        return self

    def quantize(self, w: Tensor) -> tuple[Tensor, Tensor]:
        """The int8 codes and fp32 scales of `w`."""
        return ops.quantize(w, self.rotation)

    def dequantize(self, qdata: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        return ops.dequantize(qdata, scale, dtype, self.rotation)

    def shape(self, qdata: Tensor, scale: Tensor) -> torch.Size:
        """The shape of `dequantize`'s result. `ValueError` if the scales do not fit the codes."""
        try:
            return torch.broadcast_shapes(qdata.shape, scale.shape)
        except RuntimeError as error:
            raise ValueError(
                f"scales of shape {tuple(scale.shape)} do not broadcast with codes of shape "
                f"{tuple(qdata.shape)}; one scale for each row has shape (N, 1)"
            ) from error

    def multiplies(self, qdata: Tensor, scale: Tensor) -> bool:
        """Whether the GEMM takes these scales: a scale for each column, for one, it does not."""
        return scale.dim() == 0 or scale.shape[-1] == 1
