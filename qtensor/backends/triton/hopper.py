"""The GEMM for sm_90, in Gluon: one warp loads, and two warpgroups each multiply 64 rows of a tile.

The warpgroups are not in step, so one's epilogue runs under the other's products. Matrices reach them through
one ring of stages in shared memory: for each tile the codes, then an adapter's factors, then the residual.
"""

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from qtensor.backends.operands import EXACT_SPAN, Codes, Epilogue, Product
from qtensor.backends.triton.epilogue import begin, end, finish, gate_operand, load_columns, locate
from qtensor.backends.triton.launch import Launch, strided
from qtensor.backends.triton.tiles import Tile

ROWS = gl.constexpr(64)  # of a warpgroup
WIDTH = gl.constexpr(128)  # bytes in a row of a stage


@gluon.constexpr_function
def _mma_layout(columns: int, depth: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, min(columns, 128), depth])


@gluon.jit
def _block(
    stages: gl.tensor, source: gl.tensor, stage: gl.tensor, PARTS: gl.constexpr, part: gl.constexpr
) -> gl.tensor:
    """Where a stage holds a block of `source`, or one of its equal parts."""
    HEIGHT: gl.constexpr = source.block_type.shape[0] // PARTS
    COUNT: gl.constexpr = stages.shape[1] // HEIGHT
    blocks = stages._reinterpret(
        source.dtype, [stages.shape[0] * COUNT, HEIGHT, source.block_type.shape[1]], source.layout
    )
    return blocks.index(stage * COUNT + part)


@gluon.jit
def _await(barriers: gl.tensor, step: gl.tensor, FLIP: gl.constexpr) -> gl.tensor:
    """Wait for the stage of this step of the ring, and return its index."""
    stage = (step % barriers.shape[0]).to(gl.int32)
    mbarrier.wait(barriers.index(stage), (step // barriers.shape[0] & 1).to(gl.int32) ^ FLIP)
    return stage


@gluon.jit
def _fetch(
    ring: gl.tuple,
    step: gl.tensor,
    left: gl.tensor,
    right: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    k: gl.tensor,
) -> gl.tensor:
    """Fill the next stage with blocks of `left` and, if given, `right`."""
    lefts, rights, full, free = ring
    stage = _await(free, step, 1)
    if right is None:
        mbarrier.expect(full.index(stage), left.block_type.nbytes)
    else:
        mbarrier.expect(full.index(stage), left.block_type.nbytes + right.block_type.nbytes)
        tma.async_copy_global_to_shared(right, [n, k], full.index(stage), _block(rights, right, stage, 1, 0))
    tma.async_copy_global_to_shared(left, [m, k], full.index(stage), _block(lefts, left, stage, 1, 0))
    return step + 1


@gluon.jit
def _producer(ring: gl.tuple, matrices: gl.tuple, schedule: gl.tuple) -> None:
    x, w, out, hidden, up, residual = matrices
    first_row, tiles_m, tiles_n = schedule
    BLOCK_N: gl.constexpr = w.block_type.shape[0]
    TOKENS: gl.constexpr = out.block_type.shape[0]
    step = gl.to_tensor(0).to(gl.uint32)
    for tile in range(gl.program_id(0), tiles_m * tiles_n, gl.num_programs(0)):
        tile_m, tile_n = locate(tile, tiles_m, tiles_n)
        m, n = first_row + tile_m * 2 * TOKENS, tile_n * BLOCK_N
        for k in range(0, x.shape[1], WIDTH):
            step = _fetch(ring, step, x, w, m * (ROWS // TOKENS), n, k)
        if up is not None:
            for r in range(0, up.shape[1], up.block_type.shape[1]):
                step = _fetch(ring, step, hidden, up, m, n, r)
        if residual is not None:
            for chunk in range(0, BLOCK_N, residual.block_type.shape[1]):
                step = _fetch(ring, step, residual, None, m, n, n + chunk)


@gluon.jit
def _start_product(
    ring: gl.tuple,
    stage: gl.tensor,
    left: gl.tensor,
    right: gl.tensor,
    acc: gl.tensor,
    HALF: gl.constexpr,
    ADD: gl.constexpr,
) -> gl.tensor:
    a, b = _block(ring[0], left, stage, 2, HALF), _block(ring[1], right, stage, 1, 0)
    return hopper.warpgroup_mma(a, b.permute((1, 0)), acc, use_acc=ADD, is_async=True)


@gluon.jit
def _multiply(
    ring: gl.tuple, step: gl.tensor, left: gl.tensor, right: gl.tensor, acc: gl.tensor, HALF: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Add `left · rightᵀ` to `acc`, with one product in flight while the next stage is awaited."""
    full, free = ring[2], ring[3]
    previous = 0
    acc = hopper.warpgroup_mma_init(acc)
    for k in range(0, right.shape[1], right.block_type.shape[1]):
        stage = _await(full, step, 0)
        acc = _start_product(ring, stage, left, right, acc, HALF, True)
        acc = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, (acc,)))
        mbarrier.arrive(free.index(previous), pred=k > 0)
        previous = stage
        step += 1
    acc = hopper.warpgroup_mma_wait(0, (acc,))
    mbarrier.arrive(free.index(previous))
    return step, acc


@gluon.jit
def _multiply_blocks(
    ring: gl.tuple,
    step: gl.tensor,
    x: gl.tensor,
    w: gl.tensor,
    x_scales: gl.tensor,
    w_scales: gl.tensor,
    acc: gl.tensor,
    HALF: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """The same in fp32, with each stage's product times the scales that the pointers, if given, run over."""
    y = acc.to(gl.float32)
    last = gl.cdiv(w.shape[1], WIDTH) - 1
    if w_scales is not None:
        ahead = gl.load(w_scales)
    for block in range(last + 1):
        if x_scales is not None:
            x_scale = gl.load(x_scales + block)
        stage = _await(ring[2], step, 0)
        pending = _start_product(ring, stage, x, w, acc, HALF, False)
        factor = 1.0
        if w_scales is not None:
            factor = gl.convert_layout(ahead, gl.SliceLayout(0, y.type.layout))[None, :]
            ahead = gl.load(w_scales + gl.minimum(block + 1, last))
        if x_scales is not None:
            factor *= x_scale[:, None]
        acc = hopper.warpgroup_mma_wait(0, (pending,))
        mbarrier.arrive(ring[3].index(stage))
        y = gl.fma(acc.to(gl.float32), factor, y)
        step += 1
    return step, y


@gluon.jit
def _chunks(y: gl.tensor, CHUNK: gl.constexpr) -> gl.tuple:
    """Cut a tile into runs of CHUNK columns. No value changes its thread."""
    if y.shape[1] == CHUNK:
        return (gl.convert_layout(y, _mma_layout(CHUNK, 16), assert_trivial=True),)
    else:
        left, right = y.reshape((ROWS, 2, y.shape[1] // 2)).permute((0, 2, 1)).split()
        return _chunks(left, CHUNK) + _chunks(right, CHUNK)


@gluon.jit
def _write(
    ring: gl.tuple,
    step: gl.tensor,
    y: gl.tensor,
    out: gl.tensor,
    residual: gl.tensor,
    staging: gl.tensor,
    bias: gl.tuple,
    gate: gl.tuple,
    m: gl.tensor,
    n: gl.tensor,
    T: gl.tensor,
    N: gl.tensor,
    HALF: gl.constexpr,
) -> gl.tensor:
    """Finish a tile and store it, a chunk at a time."""
    TOKENS: gl.constexpr = out.block_type.shape[0]
    CHUNK: gl.constexpr = out.block_type.shape[1]
    chunks = _chunks(y, CHUNK)
    for i in gl.static_range(len(chunks)):
        result = chunks[i]
        if TOKENS < ROWS:
            result = gl.sum(result.reshape((TOKENS, 2, CHUNK)), 1)
        rows = gl.minimum(m + gl.arange(0, TOKENS, gl.SliceLayout(1, result.type.layout)), out.shape[0] - 1)
        cols = n + i * CHUNK + gl.arange(0, CHUNK, gl.SliceLayout(0, result.type.layout))
        if residual is not None:
            stage = _await(ring[2], step, 0)
            addend = _block(ring[0], residual, stage, 2, HALF).load(result.type.layout)
            result = finish(result, bias, gate, addend.to(gl.float32), rows, cols, T, N)
        else:
            result = finish(result, bias, None, None, rows, cols, T, N)
        buffer = staging.index(i % staging.shape[0])
        tma.store_wait(staging.shape[0] - 1)
        buffer.store(result.to(out.dtype))
        hopper.fence_async_shared()
        tma.async_copy_shared_to_global(out, [m, n + i * CHUNK], buffer)
        if residual is not None:
            mbarrier.arrive(ring[3].index(stage))
            step += 1
    return step


@gluon.jit
def _touch(vectors: gl.tuple, cols: gl.tensor) -> gl.tuple:
    """Start to load a tile's scales, bias and gate, so that the epilogue finds them in L1. It gains 4%."""
    loaded = ()
    for i in gl.static_range(1, 4):
        if vectors[i] is not None:
            loaded += (gl.load(vectors[i][0] + cols * vectors[i][1 if len(vectors[i]) < 4 else 3]),)
    return loaded


@gluon.jit
def _consumer(
    ring: gl.tuple,
    matrices: gl.tuple,
    schedule: gl.tuple,
    vectors: gl.tuple,
    T: gl.tensor,
    own: gl.tuple,
    HALF: gl.constexpr,
    X_BLOCKS: gl.constexpr,
    W_BLOCKS: gl.constexpr,
) -> None:
    x, w, out, hidden, up, residual = matrices
    first_row, tiles_m, tiles_n = schedule
    x_scale_ptr, w_scale, bias, gate, N = vectors
    staging, sink = own
    BLOCK_N: gl.constexpr = w.block_type.shape[0]
    TOKENS: gl.constexpr = out.block_type.shape[0]
    LAYOUT: gl.constexpr = _mma_layout(BLOCK_N, 32)
    step = gl.to_tensor(0).to(gl.uint32)
    for tile in range(gl.program_id(0), tiles_m * tiles_n, gl.num_programs(0)):
        tile_m, tile_n = locate(tile, tiles_m, tiles_n)
        m, n = first_row + (2 * tile_m + HALF) * TOKENS, tile_n * BLOCK_N
        rows = gl.minimum(
            m * (ROWS // TOKENS) + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), x.shape[0] - 1
        )
        x_scales, w_scales = None, None
        if X_BLOCKS:
            x_scales = x_scale_ptr + rows.to(gl.int64) * gl.cdiv(x.shape[1], WIDTH)
        else:
            x_scale = gl.load(x_scale_ptr + rows)
        # One column for each thread: all of them in the tiles that take block scales.
        cols = n + gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0])) * BLOCK_N // 128
        cols = gl.minimum(cols, w.shape[0] - 1).to(gl.int64)
        touched = _touch(vectors, cols)
        if W_BLOCKS:
            w_scales = w_scale[0] + cols * w_scale[1]

        y = gl.zeros((ROWS, BLOCK_N), gl.int32, LAYOUT)
        if X_BLOCKS or W_BLOCKS:
            step, y = _multiply_blocks(ring, step, x, w, x_scales, w_scales, y, HALF)
        else:
            step, y = _multiply(ring, step, x, w, y, HALF)
        total = touched[0]
        for i in gl.static_range(1, len(touched)):
            total += touched[i]
        sink.store(total.to(gl.int8))
        y = y.to(gl.float32)
        if not W_BLOCKS:
            y *= load_columns(w_scale, n + gl.arange(0, BLOCK_N, gl.SliceLayout(0, LAYOUT)), N)
        if not X_BLOCKS:
            y *= x_scale[:, None]
        if up is not None:
            y = gl.convert_layout(y, _mma_layout(BLOCK_N, 16), assert_trivial=True)
            step, y = _multiply(ring, step, hidden, up, y, HALF)
        step = _write(ring, step, y, out, residual, staging, bias, gate, m, n, T, N, HALF)
    tma.store_wait(0)


@gluon.jit
def _own_memory(out: gl.tensor, BLOCK_N: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """A warpgroup's buffers for chunks of output, and a sink that keeps `_touch`'s loads alive."""
    TOKENS: gl.constexpr = out.block_type.shape[0]
    CHUNK: gl.constexpr = out.block_type.shape[1]
    staging = gl.allocate_shared_memory(out.dtype, [min(BLOCK_N // CHUNK, 2), TOKENS, CHUNK], out.layout)
    return staging, gl.allocate_shared_memory(gl.int8, [128], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit(do_not_specialize=["first_row", "T", "role"])
def hopper_kernel(
    x: gl.tensor,
    w: gl.tensor,
    out: gl.tensor,
    hidden: gl.tensor,
    up: gl.tensor,
    residual: gl.tensor,
    vectors: gl.tuple,
    first_row: gl.tensor,
    T: gl.tensor,
    role: gl.tensor,
    STAGES: gl.constexpr,
    X_BLOCKS: gl.constexpr,
    W_BLOCKS: gl.constexpr,
) -> None:
    """Computes the rows from `first_row` to the end of the descriptor `out`."""
    BLOCK_N: gl.constexpr = w.block_type.shape[0]
    TOKENS: gl.constexpr = out.block_type.shape[0]
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(free.index(stage), count=2)
    lefts = gl.allocate_shared_memory(gl.int8, [STAGES, 2 * ROWS, WIDTH], x.layout)
    rights = gl.allocate_shared_memory(gl.int8, [STAGES, BLOCK_N, WIDTH], w.layout)
    ring = (lefts, rights, full, free)
    matrices = (x, w, out, hidden, up, residual)
    schedule = (first_row, gl.cdiv(out.shape[0] - first_row, 2 * TOKENS), gl.cdiv(w.shape[0], BLOCK_N))
    begin(role)
    gl.warp_specialize(
        [
            (
                _consumer,
                (ring, matrices, schedule, vectors, T, _own_memory(out, BLOCK_N), 0, X_BLOCKS, W_BLOCKS),
            ),
            (
                _consumer,
                (ring, matrices, schedule, vectors, T, _own_memory(out, BLOCK_N), 1, X_BLOCKS, W_BLOCKS),
            ),
            (_producer, (ring, matrices, schedule)),
        ],
        [4, 1],
        [232, 40],
    )
    end()


def _is_matrix(tensor: Tensor | None) -> bool:
    """Whether a tensor descriptor can address it as (rows, columns)."""
    if tensor is None:
        return True
    if tensor.dim() == 3 and len(tensor) > 1 and tensor.stride(0) != tensor.stride(1) * tensor.shape[1]:
        return False
    pitch = tensor.stride(-2)
    aligned = (pitch * tensor.itemsize | tensor.data_ptr()) % 16 == 0
    return aligned and tensor.stride(-1) == 1 and pitch >= tensor.shape[-1]


def takes(codes: Codes, product: Product, epilogue: Epilogue) -> bool:
    """Whether this kernel can compute the product."""
    _, planes, K = codes.qdata.shape
    matrices = (
        codes.qdata.view(-1, K),
        product.qdata,
        product.out,
        product.hidden,
        product.up,
        epilogue.residual,
    )
    blocks = product.scale.shape[1]
    return (
        not codes.qdata.is_floating_point()
        and K <= EXACT_SPAN
        and (blocks == 1 or (blocks * WIDTH.value == K and product.scale.stride(1) == 1))
        and (product.up is None or (planes == 1 and product.up.itemsize == 2))
        and (epilogue.residual is None or epilogue.residual.dtype == product.out.dtype)
        and all(map(_is_matrix, matrices))
    )


def _describe(matrix: Tensor | None, rows: int, height: int) -> TensorDescriptor | None:
    """The first `rows` rows, in blocks of `height` rows by WIDTH bytes."""
    if matrix is None:
        return None
    layout = gl.NVMMASharedLayout(WIDTH.value, 8 * matrix.itemsize)
    block = [height, WIDTH.value // matrix.itemsize]
    return TensorDescriptor(matrix, [rows, matrix.shape[-1]], [matrix.stride(-2), 1], block, layout)


def gemm(
    codes: Codes, product: Product, epilogue: Epilogue, tile: Tile, role: int, rows: range, processors: int
) -> Launch:
    M, planes, K = codes.qdata.shape
    N, tokens = len(product.qdata), tile.m // planes
    matrices = (
        _describe(codes.qdata.view(-1, K), rows.stop * planes, tile.m),
        _describe(product.qdata, N, tile.n),
        _describe(product.out, rows.stop, tokens // 2),
        _describe(product.hidden, rows.stop, tokens),
        _describe(product.up, N, tile.n),
        _describe(epilogue.residual, rows.stop, tokens),
    )
    vectors = (
        codes.scale,
        strided(product.scale),
        strided(product.bias),
        gate_operand(epilogue),
        N if N % tile.n else None,
    )
    T = M if epilogue.residual is None else epilogue.residual.shape[1]
    sizes = (rows.start, T, role)
    constants = (tile.stages, codes.scale.shape[-1] > 1, product.scale.shape[1] > 1)
    programs = min(triton.cdiv(len(rows), tokens) * triton.cdiv(N, tile.n), processors)
    options = {"num_warps": 4, "enable_fp_fusion": False, "launch_pdl": True}
    return Launch(hopper_kernel, programs, (*matrices, vectors, *sizes, *constants), options)
