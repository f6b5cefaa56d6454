"""Launch shapes, from tables. Nothing is tuned at run time. Timings are from an H100 or H200."""

from math import inf
from typing import Literal, NamedTuple

from triton import cdiv, next_power_of_2


class Tile(NamedTuple):
    """A GEMM's output tile of `m` × `n`, with `k` bytes of each input row in each of its pipeline `stages`.

    `loads` names the kernel: plain Triton through "pointers" or TMA "descriptors", or one of the two in
    `hopper/`. For "strips", `n` and `k` are upper bounds on what `strip_shape` gives.
    """

    m: int
    n: int
    k: int
    warps: int
    stages: int
    loads: Literal["pointers", "descriptors", "gluon", "strips"] = "pointers"
    prefetch: bool = False
    unroll: int | None = None


# Each table runs from the smallest tile to the largest. "scaled" is for sums that are scaled block by block,
# which hold two accumulators, and "float" for an unquantized input. "bytewise" is for rows that are loaded a
# byte at a time, where the other tiles run out of registers: 460 µs at 4100 × 3072 × 3001, not 7400.
Tables = dict[str, tuple[Tile, ...]]

_BYTEWISE = (Tile(16, 32, 128, 4, 2), Tile(64, 64, 64, 4, 2), Tile(128, 128, 64, 8, 2))
# These fit the 99 KiB of shared memory of RTX 30, 40 and 50 cards.
PORTABLE: Tables = {
    "int8": (Tile(16, 32, 256, 4, 6), Tile(64, 64, 128, 4, 4), Tile(128, 128, 128, 4, 3)),
    "scaled": (Tile(16, 32, 128, 4, 6), Tile(64, 128, 128, 4, 3)),
    "float": (Tile(16, 32, 1024, 2, 3), Tile(64, 64, 128, 4, 4), Tile(128, 128, 128, 4, 3)),
    "bytewise": _BYTEWISE,
}
# These fit 64 KiB. They are compiled for, but were never timed on an AMD card.
ROCM: Tables = {
    "int8": (Tile(16, 32, 256, 2, 2), Tile(64, 64, 128, 4, 2), Tile(128, 128, 64, 8, 2)),
    "scaled": (Tile(16, 32, 128, 2, 2), Tile(64, 64, 128, 4, 2)),
    "float": (Tile(16, 32, 256, 2, 2), Tile(64, 64, 128, 4, 2), Tile(128, 128, 64, 8, 2)),
    "bytewise": _BYTEWISE,
}
# The "strips" tiles have enough stages to fill over half of shared memory. With less, two programs could
# share an SM and leave another idle.
_SMALL = (
    Tile(16, 48, 512, 4, 5, "strips"),
    Tile(32, 48, 512, 4, 4, "strips"),
    Tile(64, 32, 256, 4, 6),
    Tile(64, 64, 256, 4, 6, "descriptors", prefetch=True),
)
_SMALL_SCALED = (Tile(16, 32, 128, 4, 3, prefetch=True, unroll=4), Tile(64, 64, 128, 4, 6))
_SMALL_FLOAT = (
    Tile(8, 112, 512, 4, 5, "strips"),
    Tile(16, 112, 512, 4, 4, "strips"),
    Tile(32, 48, 512, 4, 3, "strips"),
)
_WIDE = (Tile(128, 128, 128, 4, 6, "gluon"), Tile(128, 256, 128, 4, 4, "gluon"))
_TALL = (_WIDE[0], Tile(256, 128, 128, 4, 4, "gluon"))  # where the operands are swapped
HOPPER: Tables = {
    "int8": (*_SMALL, Tile(128, 64, 128, 4, 8, "gluon"), *_WIDE),
    "scaled": (*_SMALL_SCALED, *_WIDE),
    "swapped scaled": (*_SMALL_SCALED, *_TALL),
    "swapped float": (*_SMALL_FLOAT, Tile(64, 128, 128, 4, 6, "gluon"), *_TALL),
}

# For `split_gemm.py`, with `k` in columns. The second is for a transposed weight, two programs to an SM.
SPLIT = (Tile(64, 128, 128, 8, 4), Tile(128, 128, 128, 8, 4))
SPLIT_TRANSPOSED = (Tile(16, 128, 64, 4, 4), Tile(64, 128, 128, 4, 3))

Cuts = list[tuple[Tile, range]]


def choose(
    table: tuple[Tile, ...], M: int, planes: int, widths: list[int], processors: int
) -> tuple[Tile, Cuts]:
    """The tile for projections of these widths that run together, and the tiles and rows for the last one.

    A wave is one tile on every SM. A tile's time goes with the bytes that it loads, so the best has the least
    waves · (m + n), and then the least padding. Where a last wave would be under half full, its rows take
    half-width tiles: 64 µs, not 73, at 4608 × 3072 × 3072.
    """

    def count(tile: Tile) -> int:
        return cdiv(M * planes, tile.m) * sum(cdiv(N, tile.n) for N in widths)

    def padded(tile: Tile) -> int:
        return count(tile) * tile.m * tile.n

    for tile in table:
        if M * planes <= tile.m <= 32:
            return tile, [(tile, range(M))]
    tall = [tile for tile in reversed(table) if tile.m > 32]
    if table[-1].n > 128 and 5 * sum(-N % table[-1].n for N in widths) >= sum(widths):  # a fifth is padding
        return choose(table[:-1], M, planes, widths, processors)  # 19.7 µs, not 22.8, at 8192 × 640 × 640
    options = [(cdiv(count(t), processors) * (t.m + t.n), t, [(t, range(M))]) for t in tall]
    narrow, wide = table[-2:]
    waves, excess = divmod(count(wide), processors)
    split = (cdiv(M * planes, wide.m) - cdiv(excess, cdiv(widths[-1], wide.n))) * wide.m // planes
    if narrow.loads == "gluon" and 0 < waves < 16 and 0 < 2 * excess <= processors and split > 0:
        cost = waves * (wide.m + wide.n) + narrow.m + narrow.n
        options.append((cost, wide, [(wide, range(split)), (narrow, range(split, M))]))
    return min(options, key=lambda option: (option[0], padded(option[1])))[1:]


def strip_shape(tile: Tile, share: int) -> tuple[int, int]:
    """The strips of 16 rows in a tile, and the columns in a run, where each SM has `share` strips.

    Three strips are the fastest, unless another number wastes less: five take 14.0 µs at 16 × 10240 × 3840,
    not 14.6. More strips get shorter runs, which keeps a stage's size.
    """
    options = [strips for strips in (3, 5, 7, 2) if 16 * strips <= tile.n]
    strips = min(min(options, key=lambda strips: -share % strips), share)
    return strips, tile.k // (4 if strips <= 3 else 8)


ROW_CLASSES = (32, 768, inf)  # the most rows for each of the quantizer's shapes


class RowShape(NamedTuple):
    """How the quantizer takes a row: in pieces of `piece` columns, by `spread` programs of `warps` warps."""

    warps: int
    piece: int
    fold: bool = False
    spread: int = 1


def quantizer_shape(widths: list[int], group_size: int, rows: float, scaled: bool) -> RowShape:
    """The shape for `rows` rows, each made of parts of these widths.

    With few rows the time is one row's latency, so a row gets more warps, or several programs if it needs no
    maximum. `fold` (see `load_piece`) wins on wide rows that need little padding: 87 µs against 90 for GELU
    and a cat at 4608 × 15360.
    """
    K = sum(widths)
    fewest, few_rows = rows <= ROW_CLASSES[0], rows <= ROW_CLASSES[1]
    if fewest and not scaled and len(widths) == 1 and group_size <= 256:
        warps = 1 if K <= 8192 else 2
        return RowShape(warps, 256 * warps, spread=cdiv(K, 256 * warps))
    if K > 32768 or group_size > 1024:
        piece = max(next_power_of_2(K) // 8, group_size)
        return RowShape(min(max(piece // 512, 1), 16), piece)
    padded = sum(cdiv(width, 4096) * 4096 for width in widths)
    if group_size >= 256 and K > 8192 and padded <= min(1.1 * K, 16384) and not few_rows:
        return RowShape(4, 4096, fold=True)
    columns = 256 if few_rows else 1280 if 1536 < K <= 4096 else 1792  # of a warp
    warps = min(next_power_of_2(cdiv(K, columns)), 16)
    return RowShape(warps, max(min(256 * warps, next_power_of_2(K)), 128, group_size))
