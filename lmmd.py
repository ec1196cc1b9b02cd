"""Local maximum mean discrepancy (LMMD; Zhu et al. 2020). One file, torch only. MIT licence.

    from lmmd import compute_ramp, lmmd
    lam = 1.5 * compute_ramp(step)  # step: the optimiser steps taken so far
    loss = F.cross_entropy(g(z_s), y_s) + lam * lmmd(z_s, y_s, z_t, g(z_t).softmax(1))

Keep the ramp. The bandwidth b below has no gradient, so the gradient always reduces distances,
although scaling the embedding leaves the value unchanged. Only the cross-entropy opposes this,
and with lam = 1.5 from the first step the embedding collapses before g has learned.

LMMD is the squared MMD between the source and the target within a class, averaged over the classes
present in both:

    LMMD = mean_c | sum_i w^s_ic phi(z^s_i) - sum_j w^t_jc phi(z^t_j) |^2 = sum_c w_c' K w_c

    w    both domains' labels stacked; each class sums to +1 in the source and -1 in the target
    K    sum over m in {1/4, 1/2, 1, 2, 4} of exp(-D / (b m))
    D    squared distances between all n rows
    b    sum(D) / (n^2 - n), a constant for the gradient

Part 1 is the whole definition. Part 2 gives the same value and gradient in memory linear in n.
Part 3 holds its GPU code, and Part 4 validates the arguments.
"""

import functools
import math
import threading
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

try:
    import triton
    import triton.language as tl
except ImportError:
    triton = None

# ---- Part 1: the definition ----------------------------------------------------------------------


def compute_ramp(step: int, ramp_steps: int = 1000) -> float:
    """DeepDA's default factor on lambda: 0 at step 0, and tanh(1/2) = 0.46 from `ramp_steps` on."""
    return math.tanh(min(step / ramp_steps, 1) / 2)


def lmmd_plain(z_s: Tensor, y_s: Tensor, z_t: Tensor, y_t: Tensor) -> Tensor:
    """The published loss, differentiated by autograd. Takes `lmmd`'s tensors, unvalidated."""
    z = torch.cat([z_s, z_t])  # (n, d)
    z = z - z[:1].detach()  # D is shift-invariant, and its Gram form is accurate only near 0
    n = len(z)
    squared_norms = z.square().sum(1)
    D = squared_norms[:, None] + squared_norms[None, :] - 2 * z @ z.T  # (n, n)
    b = D.detach().sum() / (n * n - n)
    b = torch.where(b == 0, 1, b)  # if all rows are identical, any bandwidth gives a loss of 0
    K = torch.stack([torch.exp(-D / (b * m)) for m in (0.25, 0.5, 1, 2, 4)]).sum(0)
    w = compute_class_weights(y_s, y_t, z.dtype)  # (n, C)
    return (w * (K @ w)).sum()


def compute_class_weights(y_s: Tensor, y_t: Tensor, dtype: torch.dtype) -> Tensor:
    """Compute w (n, C), divided by sqrt(number of shared classes) so that sum_c is their mean."""
    class_count = _count_classes(y_s, y_t)
    p_s = _convert_to_probabilities(y_s, class_count).to(dtype)  # (n_s, C)
    p_t = _convert_to_probabilities(y_t, class_count).to(dtype)  # (n_t, C)
    is_shared = _find_present_classes(p_s) & _find_present_classes(p_t)  # (C,)
    w_s = p_s / p_s.sum(0).clamp_min(1e-30)  # the clamp avoids 0 / 0 for an absent class
    w_t = -p_t / p_t.sum(0).clamp_min(1e-30)
    shared_count = is_shared.sum(dtype=dtype).clamp_min(1)
    return torch.cat([w_s, w_t]) * is_shared / shared_count.sqrt()


def _count_classes(y_s: Tensor, y_t: Tensor) -> int:
    for y in (y_s, y_t):
        if y.ndim == 2:
            return y.shape[1]
    return int(max(y_s.max(), y_t.max())) + 1


def _convert_to_probabilities(y: Tensor, class_count: int) -> Tensor:
    return y.detach() if y.ndim == 2 else F.one_hot(y.long(), class_count)


def _find_present_classes(p: Tensor) -> Tensor:  # (rows, C) -> bool (C,)
    """A class is present if it is the most probable class of a row. A row of zeros has none."""
    return (F.one_hot(p.argmax(1), p.shape[1]) * p).any(0)


def lmmd(z_s: Tensor, y_s: Tensor, z_t: Tensor, y_t: Tensor, backend: str = "auto") -> Tensor:
    """Compute LMMD in fp32 (fp64 for fp64 embeddings), under autocast too.

    Args:
        z_s: Source embeddings, (n_s, d).
        y_s: Source labels: integers (n_s,) or (n_s, 1), or probabilities (n_s, C), in which a row
            of zeros has no weight. Labels receive no gradient.
        z_t: Target embeddings, (n_t, d).
        y_t: Target labels, in any of the forms of `y_s`.
        backend: "auto", "triton", "blocked" (torch operations) or "plain" (`lmmd_plain`, the only
            one with second derivatives).

    Returns:
        A 0-dimensional tensor. It is 0 if no class is shared, and NaN if an input contains NaN.

    Raises:
        ValueError: A shape, a label dtype or `backend` is invalid, or a label on the CPU is out
            of range.
    """
    y_s = _squeeze_integer_labels(y_s)
    y_t = _squeeze_integer_labels(y_t)
    _validate_inputs(z_s, y_s, z_t, y_t)
    dtype = torch.float64 if torch.float64 in (z_s.dtype, z_t.dtype) else torch.float32
    z_s = z_s.to(dtype)
    z_t = z_t.to(dtype)
    with torch.autocast(z_s.device.type, enabled=False):
        if backend == "plain":
            return lmmd_plain(z_s, y_s, z_t, y_t)
        return _FusedLMMDFunction.apply(z_s, y_s.detach(), z_t, y_t.detach(), backend)


# ---- Part 2: the fused path ----------------------------------------------------------------------
#
# Centre z. Then sum(D) = 2 n sum(|z|^2), so b needs no pass over pairs. With u = z / sqrt(4 b) and
# e = exp(-|u_i - u_j|^2), the five Gaussians are one exponential, squared four times:
#
#     K = e + e^2 + e^4 + e^8 + e^16                    loss = sum(P * K), where P = w w'
#     M = P * (e + 2 e^2 + 4 e^4 + 8 e^8 + 16 e^16)     dloss/du = 4 (M u - rowsum(M) u)
#
# So the forward pass computes the gradient, from one block of M's rows at a time. M is symmetric:
# a row block starts at the diagonal, and its columns right of the diagonal square are used a second
# time, transposed, for the rows below.

CPU_BLOCK_ROWS = 256  # a row block fits in the CPU's cache
# On a GPU, large row blocks need fewer kernel launches.
MAX_GPU_BLOCK_ROWS = 2048
MAX_TRITON_BLOCK_ELEMENTS = 2**26  # one fp32 buffer of 256 MB
MAX_TORCH_BLOCK_ELEMENTS = 2**24  # three fp32 buffers of 64 MB


def choose_backend(
    device: torch.device, dtype: torch.dtype = torch.float32, backend: str = "auto"
) -> str:
    """Return the backend that `lmmd(..., backend)` runs for embeddings of `dtype` on `device`.

    Raises:
        ValueError: `backend` is unknown, or is "triton" without Triton or with float64.
    """
    supports_triton = triton is not None and dtype != torch.float64
    if backend == "auto":
        if supports_triton and device.type == "cuda" and _can_launch_triton(device):
            return "triton"
        return "blocked"
    if backend not in ("triton", "blocked", "plain"):
        raise ValueError(f"backend must be auto, triton, blocked or plain, got {backend!r}")
    if backend == "triton" and not supports_triton:
        raise ValueError("backend 'triton' requires Triton, and embeddings of at most 32 bits")
    return backend


class _FusedLMMDFunction(torch.autograd.Function):
    """The forward pass computes the gradient too, and the backward pass only scales it."""

    @staticmethod
    def forward(
        ctx: Any, z_s: Tensor, y_s: Tensor, z_t: Tensor, y_t: Tensor, backend: str
    ) -> Tensor:
        if torch.compiler.is_compiling():
            loss, gradient = _loss_and_gradient_op(z_s, y_s, z_t, y_t, backend)
        elif _can_use_cuda_graph(z_s, z_t):
            loss, gradient = _run_with_cuda_graph(z_s, y_s, z_t, y_t, backend)
        else:
            loss, gradient = _compute_loss_and_gradient(z_s, y_s, z_t, y_t, backend)
        ctx.save_for_backward(gradient)
        ctx.n_s = z_s.shape[0]
        return loss

    @staticmethod
    def backward(ctx: Any, upstream_gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # create_graph=True would treat the saved gradient as constant
            raise RuntimeError("second derivatives of lmmd need backend='plain'")
        gradient = ctx.saved_tensors[0] * upstream_gradient
        return gradient[: ctx.n_s], None, gradient[ctx.n_s :], None, None


def _compute_loss_and_gradient(
    z_s: Tensor, y_s: Tensor, z_t: Tensor, y_t: Tensor, backend: str
) -> tuple[Tensor, Tensor]:
    """Return the loss and its gradient (n, d) with respect to cat([z_s, z_t])."""
    w, c = _compute_pair_weights(y_s, y_t, z_s.dtype)
    u, squared_norms, scale = _centre_and_scale(z_s, z_t)
    n = len(u)

    backend = choose_backend(u.device, u.dtype, backend)
    is_triton = backend == "triton"
    compute_row_block = _compute_row_block_triton if is_triton else _compute_row_block_torch
    use_split_matmul = is_triton and n >= MIN_SPLIT_MATMUL_ROWS and _has_fast_tensor_cores(u)
    add_matmul = _add_matmul_triton if use_split_matmul else Tensor.addmm_
    block_rows = _choose_block_rows(n, u.device, backend)

    block_losses = []
    Mu = torch.zeros_like(u)  # (n, d)
    row_sums = torch.zeros_like(squared_norms)  # (n,)
    for row_start in range(0, n, block_rows):
        row_end = min(row_start + block_rows, n)
        row_count = row_end - row_start
        M, block_loss = compute_row_block(
            u[row_start:], squared_norms[row_start:], w[row_start:], c[row_start:], row_count
        )  # M is (row_count, n - row_start)
        block_losses.append(block_loss)
        add_matmul(Mu[row_start:row_end], M, u[row_start:])
        row_sums[row_start:row_end].add_(M.sum(1))
        if row_end < n:
            M = M[:, row_count:].T  # the block below the diagonal, (n - row_end, row_count)
            add_matmul(Mu[row_end:], M, u[row_start:row_end])
            row_sums[row_end:].add_(M.sum(1))
    loss = torch.stack(block_losses).sum()
    gradient = Mu.addcmul_(row_sums[:, None], u, value=-1).mul_(4 * scale)
    return loss, gradient


# torch.compile sees the loop above as one operator, so its graph does not grow with n.
_loss_and_gradient_op = torch.library.custom_op(
    "lmmd::loss_and_gradient", _compute_loss_and_gradient, mutates_args=()
)


@_loss_and_gradient_op.register_fake
def _make_fake_outputs(
    z_s: Tensor, y_s: Tensor, z_t: Tensor, y_t: Tensor, backend: str
) -> tuple[Tensor, Tensor]:
    return z_s.new_empty(()), z_s.new_empty(z_s.shape[0] + z_t.shape[0], z_s.shape[1])


def _compute_pair_weights(y_s: Tensor, y_t: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return w (n, C) or (n, 1), and c (n,), such that P_ij = (w_i . w_j) [c_i == c_j]."""
    if y_s.ndim == 2 or y_t.ndim == 2:
        w = compute_class_weights(y_s, y_t, dtype)
        return w.contiguous(), w.new_zeros(len(w), dtype=torch.long)
    # With integer labels in both domains, finding C would need a host synchronisation. Instead, w
    # holds each row's only non-zero weight, and c holds its class.
    n_s = len(y_s)
    c = torch.cat([y_s.long(), y_t.long()])
    source_counts = _count_occurrences(c, c[:n_s]).to(dtype)  # (n,)
    target_counts = _count_occurrences(c, c[n_s:]).to(dtype)  # (n,)
    is_shared = source_counts * target_counts > 0
    w = torch.cat([1 / source_counts[:n_s], -1 / target_counts[n_s:]]) * is_shared
    shared_count = w[:n_s].sum().clamp_min(1)  # each shared class's source weights sum to 1
    return (w / shared_count.sqrt())[:, None], c


def _count_occurrences(queries: Tensor, labels: Tensor) -> Tensor:
    """For each element of `queries`, count the elements of `labels` that equal it."""
    labels = labels.sort().values
    return torch.searchsorted(labels, queries, right=True) - torch.searchsorted(labels, queries)


def _centre_and_scale(z_s: Tensor, z_t: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return u (n, d), its squared row norms (n,), and the scale 1 / sqrt(4 b)."""
    # Subtracting a row first makes identical rows exactly 0, which the rounded mean may not.
    u = torch.cat([z_s, z_t]).contiguous().sub_(z_s[0])
    u -= u.mean(0)
    squared_norms = torch.linalg.vector_norm(u, dim=1).square()
    b = squared_norms.sum() * (2 / (len(u) - 1))
    scale = (4 * b.masked_fill(b == 0, 1)).rsqrt()
    u *= scale
    squared_norms *= scale * scale
    return u, squared_norms, scale


def _choose_block_rows(n: int, device: torch.device, backend: str) -> int:
    if device.type == "cpu":
        return CPU_BLOCK_ROWS
    max_elements = MAX_TRITON_BLOCK_ELEMENTS if backend == "triton" else MAX_TORCH_BLOCK_ELEMENTS
    return max(1, min(MAX_GPU_BLOCK_ROWS, max_elements // n))


def _compute_row_block_torch(
    u: Tensor, squared_norms: Tensor, w: Tensor, c: Tensor, row_count: int
) -> tuple[Tensor, Tensor]:
    """Return the first `row_count` rows of M, and the loss of those rows and their transpose."""
    e = torch.addmm(squared_norms, u[:row_count], u.T, beta=-1, alpha=2)  # 2 u_i . u_j - |u_j|^2
    e.sub_(squared_norms[:row_count, None]).exp_()  # (row_count, n)
    K = e.clone()
    M = e.clone()
    for power in (2, 4, 8, 16):
        e.mul_(e)
        K += e
        M.add_(e, alpha=power)
    P = torch.mm(w[:row_count], w.T, out=e)  # reuses the buffer of e
    P *= c[:row_count, None] == c
    K *= P
    M *= P
    return M, K.sum() + K[:, row_count:].sum()


# ---- Part 3: Triton kernels and CUDA graphs ------------------------------------------------------


class TileConfig(NamedTuple):
    """A kernel's launch configuration."""

    size: int  # rows and columns of the output tile that one program computes
    depth: int  # elements of the inner dimension that one loop iteration reads
    warp_count: int


SMALL_TILE = TileConfig(size=32, depth=32, warp_count=4)
MEDIUM_TILE = TileConfig(size=64, depth=32, warp_count=4)
LARGE_TILE = TileConfig(size=128, depth=16, warp_count=8)
MATMUL_TILE = TileConfig(size=128, depth=32, warp_count=8)
MIN_SPLIT_MATMUL_ROWS = 2049  # fewer rows give too few tiles to occupy the GPU

MAX_CUDA_GRAPH_ROWS = 4096
MAX_CUDA_GRAPH_ELEMENTS = 2**22
MAX_CUDA_GRAPH_COUNT = 8

if triton is not None:

    @triton.jit
    def _compute_gram_tile(  # type: ignore[no-untyped-def]
        x,
        i,
        j,
        row_count,
        n,
        WIDTH: tl.constexpr,
        TILE_SIZE: tl.constexpr,
        TILE_DEPTH: tl.constexpr,
        PRECISION: tl.constexpr,
    ):
        """Compute x[i] x[j]' for x (n, WIDTH). It is 0 where i >= row_count or j >= n."""
        total = tl.zeros((TILE_SIZE, TILE_SIZE), tl.float32)
        for start in range(0, WIDTH, TILE_DEPTH):
            k = start + tl.arange(0, TILE_DEPTH)
            left_pointers = x + i[:, None] * WIDTH + k[None, :]
            left = tl.load(left_pointers, (i[:, None] < row_count) & (k[None, :] < WIDTH), 0.0)
            right_pointers = x + j[None, :] * WIDTH + k[:, None]
            right = tl.load(right_pointers, (j[None, :] < n) & (k[:, None] < WIDTH), 0.0)
            total = tl.dot(left, right, total, input_precision=PRECISION)
        return total

    @triton.jit(do_not_specialize=["row_count", "n"])
    def _row_block_kernel(  # type: ignore[no-untyped-def]
        u,
        squared_norms,
        w,
        c,
        M,
        tile_losses,
        row_count,
        n,
        U_WIDTH: tl.constexpr,
        W_WIDTH: tl.constexpr,
        TILE_SIZE: tl.constexpr,
        TILE_DEPTH: tl.constexpr,
        PRECISION: tl.constexpr,
    ):
        """Write one tile of M (row_count, n), and that tile's element of `tile_losses`."""
        i = tl.program_id(0).to(tl.int64) * TILE_SIZE + tl.arange(0, TILE_SIZE)
        j = tl.program_id(1).to(tl.int64) * TILE_SIZE + tl.arange(0, TILE_SIZE)
        gram = _compute_gram_tile(u, i, j, row_count, n, U_WIDTH, TILE_SIZE, TILE_DEPTH, PRECISION)
        exponent = 2 * gram - tl.load(squared_norms + i, i < row_count, 0.0)[:, None]
        exponent = exponent - tl.load(squared_norms + j, j < n, 0.0)[None, :]
        e = tl.exp(exponent)
        e2 = e * e
        e4 = e2 * e2
        e8 = e4 * e4
        e16 = e8 * e8
        c_i = tl.load(c + i, i < row_count, 0)[:, None]
        c_j = tl.load(c + j, j < n, 0)[None, :]
        is_same_class = c_i == c_j
        # 16 is the smallest depth that tl.dot accepts. P is 0 outside the row block.
        P = _compute_gram_tile(w, i, j, row_count, n, W_WIDTH, TILE_SIZE, 16, "ieee")
        P = P * is_same_class.to(tl.float32)
        in_bounds = (i[:, None] < row_count) & (j[None, :] < n)
        M_pointers = M + i[:, None] * n + j[None, :]
        tl.store(M_pointers, P * (e + 2 * e2 + 4 * e4 + 8 * e8 + 16 * e16), in_bounds)
        column_losses = tl.sum(P * (e + e2 + e4 + e8 + e16), 0)
        # Columns right of the diagonal square count twice, once for their transpose.
        loss = tl.sum(column_losses * tl.where(j < row_count, 1.0, 2.0))
        # Each tile has its own output element, because atomic additions are not deterministic.
        tl.store(tile_losses + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), loss)

    @triton.jit
    def _matmul_kernel(  # type: ignore[no-untyped-def]
        output,
        M,
        u,
        row_count,
        n,
        row_stride,
        column_stride,
        U_WIDTH: tl.constexpr,
        TILE_SIZE: tl.constexpr,
        TILE_DEPTH: tl.constexpr,
    ):
        """Add one tile of M (row_count, n) @ u (n, U_WIDTH) to `output`. The strides are M's."""
        tile_row = tl.program_id(0).to(tl.int64) // tl.cdiv(U_WIDTH, TILE_SIZE)
        i = tile_row * TILE_SIZE + tl.arange(0, TILE_SIZE)
        tile_column = tl.program_id(0) % tl.cdiv(U_WIDTH, TILE_SIZE)
        j = tile_column * TILE_SIZE + tl.arange(0, TILE_SIZE)
        total = tl.zeros((TILE_SIZE, TILE_SIZE), tl.float32)
        for start in range(0, n, TILE_DEPTH):
            k = start + tl.arange(0, TILE_DEPTH).to(tl.int64)
            a_pointers = M + i[:, None] * row_stride + k[None, :] * column_stride
            a = tl.load(a_pointers, (i[:, None] < row_count) & (k[None, :] < n), 0.0)
            b_pointers = u + k[:, None] * U_WIDTH + j[None, :]
            b = tl.load(b_pointers, (k[:, None] < n) & (j[None, :] < U_WIDTH), 0.0)
            # a b = a_low b_high + a_high b_low + a_high b_high, omitting the small a_low b_low.
            a_high = a.to(tl.bfloat16)
            b_high = b.to(tl.bfloat16)
            a_low = (a - a_high).to(tl.bfloat16)
            correction = tl.dot(a_low, b_high)
            b_low = (b - b_high).to(tl.bfloat16)
            correction = tl.dot(a_high, b_low, correction)
            total += tl.dot(a_high, b_high, correction)
        output_pointers = output + i[:, None] * U_WIDTH + j[None, :]
        in_bounds = (i[:, None] < row_count) & (j[None, :] < U_WIDTH)
        tl.store(output_pointers, tl.load(output_pointers, in_bounds) + total, in_bounds)


@functools.cache
def _can_launch_triton(device: torch.device) -> bool:
    """Try a launch: Triton needs a supported GPU, a C compiler, Python.h and a writable cache."""
    try:
        u = torch.zeros(2, 16, device=device)
        _compute_row_block_triton(u, u[0], u, u[0].long(), 2)
    except Exception:
        return False
    return True


def _has_fast_tensor_cores(u: Tensor) -> bool:
    """On an A100 or H100, three low-precision matmuls take less time than one in fp32."""
    return u.is_cuda and torch.cuda.get_device_capability(u.device) in ((8, 0), (9, 0))


def _choose_tile_config(n: int) -> TileConfig:
    """Small inputs need small tiles to occupy the GPU."""
    if n <= 512:
        return SMALL_TILE
    if n <= 2048:
        return MEDIUM_TILE
    return LARGE_TILE


def _compute_row_block_triton(
    u: Tensor, squared_norms: Tensor, w: Tensor, c: Tensor, row_count: int
) -> tuple[Tensor, Tensor]:
    """Compute the result of `_compute_row_block_torch` with one kernel."""
    n, d = u.shape
    tile = _choose_tile_config(n)
    grid = (triton.cdiv(row_count, tile.size), triton.cdiv(n, tile.size))
    M = u.new_empty(row_count, n)
    tile_losses = u.new_empty(grid)
    # One TF32 matmul is too inaccurate for small distances; tf32x3 has the accuracy of fp32.
    precision = "tf32x3" if _has_fast_tensor_cores(u) else "ieee"
    with torch.cuda.device_of(u):
        _row_block_kernel[grid](
            u,
            squared_norms,
            w,
            c,
            M,
            tile_losses,
            row_count,
            n,
            U_WIDTH=d,
            W_WIDTH=w.shape[1],
            TILE_SIZE=tile.size,
            TILE_DEPTH=tile.depth,
            PRECISION=precision,
            num_warps=tile.warp_count,
        )
    return M, tile_losses.sum()


def _add_matmul_triton(output: Tensor, M: Tensor, u: Tensor) -> None:
    """Compute output += M u, with each factor split into a bf16 value and a bf16 remainder.

    `output` and `u` must be contiguous.
    """
    row_count, n = M.shape
    row_stride, column_stride = M.stride()
    d = u.shape[1]
    tile_count = triton.cdiv(row_count, MATMUL_TILE.size) * triton.cdiv(d, MATMUL_TILE.size)
    with torch.cuda.device_of(u):
        _matmul_kernel[(tile_count,)](
            output,
            M,
            u,
            row_count,
            n,
            row_stride,
            column_stride,
            U_WIDTH=d,
            TILE_SIZE=MATMUL_TILE.size,
            TILE_DEPTH=MATMUL_TILE.depth,
            num_warps=MATMUL_TILE.warp_count,
        )


class _CapturedGraph(NamedTuple):
    """A CUDA graph of `_compute_loss_and_gradient`, with the tensors that it reads and writes."""

    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    loss: Tensor
    gradient: Tensor


_cuda_graph_cache: dict[tuple, _CapturedGraph] = {}


def _can_use_cuda_graph(z_s: Tensor, z_t: Tensor) -> bool:
    return (
        z_s.is_cuda
        and len(z_s) + len(z_t) <= MAX_CUDA_GRAPH_ROWS
        and z_s.numel() + z_t.numel() <= MAX_CUDA_GRAPH_ELEMENTS
        and not torch.cuda.is_current_stream_capturing()
        and not torch.is_inference_mode_enabled()
    )


def _run_with_cuda_graph(
    z_s: Tensor, y_s: Tensor, z_t: Tensor, y_t: Tensor, backend: str
) -> tuple[Tensor, Tensor]:
    """Replay `_compute_loss_and_gradient` from a cached graph, to avoid about 50 kernel launches.

    Once the cache is full, inputs with a new cache key run without a graph.
    """
    inputs = (z_s, y_s, z_t, y_t)
    stream = torch.cuda.current_stream(z_s.device)
    signature = tuple((x.shape, x.dtype) for x in inputs)
    key = (stream, threading.get_ident(), backend, signature)
    if key not in _cuda_graph_cache:
        if len(_cuda_graph_cache) >= MAX_CUDA_GRAPH_COUNT:
            return _compute_loss_and_gradient(*inputs, backend)
        _cuda_graph_cache[key] = _capture_cuda_graph(inputs, backend, stream)
    captured = _cuda_graph_cache[key]
    for static_input, x in zip(captured.inputs, inputs):
        static_input.copy_(x)
    captured.graph.replay()
    return captured.loss.clone(), captured.gradient.clone()


def _capture_cuda_graph(
    inputs: tuple[Tensor, Tensor, Tensor, Tensor], backend: str, stream: torch.cuda.Stream
) -> _CapturedGraph:
    static_inputs = [x.clone() for x in inputs]
    z_s, y_s, z_t, y_t = static_inputs
    graph = torch.cuda.CUDAGraph()
    capture_stream = torch.cuda.Stream(z_s.device)
    capture_stream.wait_stream(stream)
    with torch.cuda.stream(capture_stream):
        _compute_loss_and_gradient(*inputs, backend)  # compiles the kernels, which a capture cannot
        graph.capture_begin(capture_error_mode="thread_local")
        loss, gradient = _compute_loss_and_gradient(z_s, y_s, z_t, y_t, backend)
        graph.capture_end()
    stream.wait_stream(capture_stream)
    return _CapturedGraph(graph, static_inputs, loss, gradient)


# ---- Part 4: argument validation -----------------------------------------------------------------


def _squeeze_integer_labels(y: Tensor) -> Tensor:
    """Convert integer labels (n, 1) to (n,), and return any other `y` unchanged."""
    if y.shape[1:] == (1,) and not y.is_floating_point():
        return y[:, 0]
    return y


def _can_read_values(y: Tensor) -> bool:
    """Reading values would synchronise a GPU with the host, or break a compiled graph."""
    return y.is_cpu and not torch.compiler.is_compiling()


def _validate_inputs(z_s: Tensor, y_s: Tensor, z_t: Tensor, y_t: Tensor) -> None:
    _validate_domain("z_s", z_s, "y_s", y_s)
    _validate_domain("z_t", z_t, "y_t", y_t)
    if z_s.shape[1] != z_t.shape[1]:
        raise ValueError(f"z_s has {z_s.shape[1]} columns but z_t has {z_t.shape[1]}")
    if y_s.ndim == y_t.ndim == 2 and y_s.shape[1] != y_t.shape[1]:
        raise ValueError(f"y_s has {y_s.shape[1]} classes but y_t has {y_t.shape[1]}")
    if _can_read_values(y_s):
        _validate_label_range("y_s", y_s, "y_t", y_t)
        _validate_label_range("y_t", y_t, "y_s", y_s)


def _validate_domain(z_name: str, z: Tensor, y_name: str, y: Tensor) -> None:
    if z.ndim != 2 or z.numel() == 0:
        raise ValueError(f"{z_name} must be non-empty with shape (n, d), got {tuple(z.shape)}")
    is_labels = y.ndim == 1 and not y.is_floating_point()
    is_probabilities = y.ndim == 2
    if not (is_labels or is_probabilities) or len(y) != len(z) or y.numel() == 0:
        raise ValueError(
            f"{y_name} must be integer labels ({len(z)},) or probabilities ({len(z)}, C), "
            f"got {y.dtype} of shape {tuple(y.shape)}"
        )
    if y.shape[1:] == (1,):  # the probabilities of a single class must all be 1
        message = f"{y_name} has one column of floats; pass integer labels, or one column per class"
        if _can_read_values(y) and (y != 1).any():
            raise ValueError(message)
        torch._assert_async((y == 1).all(), message)


def _validate_label_range(name: str, y: Tensor, other_name: str, other_y: Tensor) -> None:
    if (y < 0).any():
        raise ValueError(
            f"{name} has negative values; pass labels from 0, or probabilities and not logits"
        )
    if y.ndim == 1 and other_y.ndim == 2 and y.max() >= other_y.shape[1]:
        raise ValueError(
            f"{name} has label {int(y.max())}, but {other_name} has {other_y.shape[1]} classes"
        )
