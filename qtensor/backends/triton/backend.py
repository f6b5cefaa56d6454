"""Turns each request into kernel launches, for one device."""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from typing import Any

import torch
import triton
from torch import Tensor

from qtensor.backends.operands import NORMS, Codes, Epilogue, Heads, Product, Prologue
from qtensor.backends.scratch import scratch_limit
from qtensor.backends.triton import gemm, hopper, launch, quantizer, rotary, tiles
from qtensor.backends.triton.epilogue import FOLLOWER, LEADER, SERIAL
from qtensor.backends.triton.launch import Launch


def _kind(operand: Any) -> Any:
    """What kernels specialize on, without the number of rows."""
    if isinstance(operand, Tensor):
        return operand.dtype, operand.shape[-1], tuple(min(stride, 2) for stride in operand.stride())
    return tuple(map(_kind, operand)) if isinstance(operand, tuple) else operand


class Triton:
    """`arch` is a compute capability (89), an AMD name ("gfx1100"), or None in the interpreter."""

    name = "triton"

    def __init__(self, device: torch.device, arch: int | str | None, processors: int) -> None:
        self.device, self.arch, self.processors = device, arch, processors
        self.tables = tiles.ROCM if isinstance(arch, str) else tiles.PORTABLE
        self.overlap = isinstance(arch, int) and arch >= 90
        self.built: set[Any] = set()

    @classmethod
    def for_device(cls, device: torch.device) -> "Triton":
        if device.type != "cuda":
            return cls(device, None, 4)
        card = torch.cuda.get_device_properties(device)
        arch = card.gcnArchName if torch.version.hip else 10 * card.major + card.minor
        return cls(device, arch, card.multi_processor_count)

    @property
    def detail(self) -> str:
        target = f"sm_{self.arch}" if isinstance(self.arch, int) else self.arch or "the interpreter"
        return f"Triton {triton.__version__} on {target}"

    def chunk_rows(self, M: int, row_bytes: int) -> int:
        # With this many rows of tiles, any four columns of tiles fill a whole wave.
        wave = 128 * max(self.processors // 4, 1)
        rows = scratch_limit() // row_bytes
        return M if rows >= M else rows // wave * wave or rows // 128 * 128 or rows

    def quantize(self, prologue: Prologue, group_size: int, codes: Codes) -> None:
        build = partial(self.quantize_launches, prologue, group_size, codes)
        self._build(partial(build, tiles.ROW_CLASSES), (group_size, len(codes.qdata[0]), prologue, codes))
        launch.run(build([len(codes.qdata)]), self.device)

    def dequantize(self, qdata: Tensor, scale: Tensor, group_size: int, out: Tensor) -> None:
        launch.run([quantizer.dequantize(qdata, scale, group_size, out)], self.device)

    def rotary(self, heads: Heads, start: int, out: Tensor) -> None:
        launch.run([rotary.rotary(heads, start, out)], self.device)

    def gemm(self, codes: Codes, products: list[Product], epilogue: Epilogue) -> None:
        for product in products:
            operands = codes, product, epilogue
            self._build(partial(self.every_launch, *operands), (len(codes.qdata[0]), *operands))
        launch.run(self.gemm_launches(codes, products, epilogue), self.device)

    def quantize_launches(
        self, prologue: Prologue, group_size: int, codes: Codes, row_counts: Sequence[float]
    ) -> list[Launch]:
        """A launch for each shape that they select. A norm has one, since that sets the order of its sums."""
        widths = [part.x.shape[-1] for part in prologue.parts]
        shapes = {
            tiles.quantizer_shape(widths, group_size, rows, codes.scale.shape[-1] > 0)
            for rows in ([inf] if prologue.parts[0].act in NORMS else row_counts)
        }
        return [quantizer.quantize(prologue, group_size, codes, shape, self.overlap) for shape in shapes]

    def gemm_launches(self, codes: Codes, products: list[Product], epilogue: Epilogue) -> list[Launch]:
        M, planes, _ = codes.qdata.shape
        widths = [len(product.qdata) for product in products]
        launches: list[Launch] = []
        for i, product in enumerate(products):
            table = self._table(codes, product, epilogue)
            # Only launches that overlap can fill each other's waves.
            shared, last = tiles.choose(
                table, M, planes, widths if self.overlap else widths[i : i + 1], self.processors
            )
            for tile, rows in last if product is products[-1] else [(shared, range(M))]:
                launches.append(self._launch(codes, product, epilogue, tile, rows, first=not launches))
        return launches

    def every_launch(self, codes: Codes, product: Product, epilogue: Epilogue) -> list[Launch]:
        """A launch of each kernel that some number of rows would select."""
        rows = range(len(codes.qdata))
        return [
            self._launch(codes, product, epilogue, t, rows, True)
            for t in self._table(codes, product, epilogue)
        ]

    def _build(self, launches: Callable[[], list[Launch]], operands: tuple[Any, ...]) -> None:
        """On a layer's first call compile all its kernels, so that no later token count has to wait."""
        if (key := _kind(operands)) not in self.built:
            launch.build(launches(), self.device)
            self.built.add(key)

    def _table(self, codes: Codes, product: Product, epilogue: Epilogue) -> tuple[tiles.Tile, ...]:
        kind = (
            "scaled" if gemm.scale_span(codes, product) else "float" if codes.qdata.itemsize > 1 else "int8"
        )
        portable = self.tables["bytewise" if kind != "scaled" and gemm.is_bytewise(product.qdata) else kind]
        if self.arch != 90 or not hopper.takes(codes, product, epilogue):
            return portable
        table = tiles.HOPPER[f"swapped {kind}" if hopper.swaps(codes, product) else kind]
        if table[0].loads == "strips" and product.qdata.shape[1] % 128:  # strips are made of whole runs
            return (portable[0], *(tile for tile in table if tile.loads != "strips"))
        return table

    def _launch(
        self, codes: Codes, product: Product, epilogue: Epilogue, tile: tiles.Tile, rows: range, first: bool
    ) -> Launch:
        role = ((LEADER if first else FOLLOWER) if self.overlap else SERIAL).value
        if tile.loads == "strips":
            return hopper.few_rows(codes, product, epilogue, tile, role, self.processors)
        if tile.loads == "gluon":
            return hopper.gemm(codes, product, epilogue, tile, role, rows, self.processors)
        return gemm.gemm(codes, product, epilogue, tile, role, isinstance(self.arch, int))
