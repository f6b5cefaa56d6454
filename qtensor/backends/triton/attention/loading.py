"""How attention's quantizers read q, k and v. An input is runs of tokens, such as the text's and the image's.

A run is (pointer, *strides, its first token) for (batch, tokens, heads, channels). Triton specializes on
multiples of 16. So that it does at any length, and even with 72 channels, the first three strides are in
bytes and the token is times 16.
"""

from itertools import accumulate
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from qtensor.backends.triton.launch import strided


def runs(xs: list[Tensor]) -> tuple[Any, ...]:
    result, starts = [], accumulate((x.shape[1] for x in xs), initial=0)
    for x, start in zip(xs, starts, strict=False):
        _, *strides, last = strided(x) or ()
        result.append((x, *(stride * x.itemsize for stride in strides), last, 16 * start))
    return tuple(result)


@triton.jit
def _pointers(run: tl.tuple, at: tl.tuple, cols: tl.tensor) -> tl.tensor:
    row = at[0] * (run[1] // 2) + (at[1] - run[5] // 16) * (run[2] // 2) + at[2] * (run[3] // 2)
    return run[0] + row + cols.to(tl.int64) * run[4]


@triton.jit
def load_head(x: tl.tuple, at: tl.tuple, valid: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """The rows `at` (batch entry, tokens, heads), each in int64, padded with zeros to 64 or 128 channels."""
    cols = tl.arange(0, 64 if D <= 64 else 128)[None, :]
    rows = 0.0
    for i in tl.static_range(len(x)):  # Triton 3.6 cannot choose between pointers on ROCm
        inside = (cols < D) & valid
        if i > 0:
            inside &= at[1] >= x[i][5] // 16
        if i + 1 < len(x):
            inside &= at[1] < x[i + 1][5] // 16
        rows = tl.load(_pointers(x[i], at, cols), inside, other=rows)
    return rows


@triton.jit
def load_keys(
    x: tl.tuple, head: tl.tensor, heads: tl.tensor, keys: tl.tensor, valid: tl.tensor, D: tl.constexpr
) -> tl.tensor:
    """Some rows of k or v. The `head` is numbered over the whole batch."""
    at = (head // heads).to(tl.int64), keys.to(tl.int64)[:, None], (head % heads).to(tl.int64)
    return load_head(x, at, valid[:, None], D)
