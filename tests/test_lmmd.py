"""lmmd.py: values and gradients of each backend, argument validation, and compilation."""

import math
import shutil
import subprocess
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, SHARED, compute_relative_error, needs_data, run_python
from lmmd_helpers import (
    DEVICES,
    assert_losses_match,
    assert_matches_float64,
    compile_kernel,
    evaluate_loss,
    make_lmmd_inputs,
    needs_triton,
    parametrize_backends,
    parametrize_fused_backends,
)
from safetensors.torch import load_file

import lmmd as lmmd_module
from bench.baselines import gram_lmmd, published_lmmd
from lmmd import LARGE_TILE, MATMUL_TILE, MEDIUM_TILE, SMALL_TILE, choose_backend, lmmd

parametrize_tiles = pytest.mark.parametrize(
    "tile", [SMALL_TILE, MEDIUM_TILE, LARGE_TILE], ids=["small", "medium", "large"]
)
SHARED_MEMORY_KIB = {75: 64, 80: 163, 86: 99, 90: 227}  # per thread block, by compute capability

# ---- Values and gradients ------------------------------------------------------------------------


@pytest.mark.parametrize("baseline", [published_lmmd, gram_lmmd])
def test_lmmd_with_random_inputs_matches_benchmark_baselines(baseline):
    assert_losses_match(lmmd, baseline, make_lmmd_inputs(20, 13, 16, 4))


@needs_data
@parametrize_backends
def test_lmmd_with_reference_inputs_matches_published_values_and_gradients(device, backend):
    reference = load_file(SHARED / "lmmd_reference.safetensors")
    case_names = {key.split(".")[0] for key in reference}
    assert len(case_names) == 7
    for name in case_names:
        inputs = [reference[f"{name}.{key}"].to(device) for key in ("z_s", "y_s", "z_t", "p_t")]
        inputs = [tensor.float() if tensor.is_floating_point() else tensor for tensor in inputs]
        loss, gradient = evaluate_loss(lmmd, *inputs, backend=backend)
        expected_loss = reference[f"{name}.loss"].item()
        expected_gradient = torch.cat([reference[f"{name}.grad_s"], reference[f"{name}.grad_t"]])
        expected_gradient = expected_gradient.float()
        assert loss.item() == pytest.approx(expected_loss, rel=1e-4, abs=1e-6), name
        assert (gradient - expected_gradient).norm() <= 1e-4 * expected_gradient.norm(), name


@parametrize_backends
@pytest.mark.parametrize(
    "n_s, n_t, d, class_count",
    [(1, 1, 5, 1), (3, 70, 1, 2), (33, 31, 67, 3), (45, 50, 19, 37), (290, 243, 9, 2)],
)
def test_lmmd_with_odd_shapes_matches_float64(device, backend, n_s, n_t, d, class_count):
    assert_matches_float64(make_lmmd_inputs(n_s, n_t, d, class_count, device), backend)


@parametrize_fused_backends
@parametrize_tiles
def test_lmmd_with_partial_tiles_and_row_blocks_matches_float64(device, backend, tile, monkeypatch):
    monkeypatch.setattr(lmmd_module, "_choose_tile_config", lambda n: tile)
    monkeypatch.setattr(lmmd_module, "_choose_block_rows", lambda n, device, backend: 70)
    monkeypatch.setattr(lmmd_module, "_cuda_graph_cache", {})  # a cached graph has another tile
    assert_matches_float64(make_lmmd_inputs(90, 71, 35, 3, device), backend)


@parametrize_backends
@pytest.mark.parametrize("soft_source, soft_target", [(False, False), (True, False), (True, True)])
def test_lmmd_with_strided_inputs_matches_float64(device, backend, soft_source, soft_target):
    z_s, y_s, z_t, p_t = make_lmmd_inputs(21, 17, 24, 5, device)
    if soft_source:
        y_s = (3 * F.one_hot(y_s, 5) + torch.rand(21, 5, device=device)).softmax(1)
    else:
        y_s = y_s.int()
    y_t = p_t.T.contiguous().T if soft_target else p_t.argmax(1)
    column_major_z_t = z_t.T.contiguous().T
    assert_matches_float64((z_s[:, ::2], y_s, column_major_z_t[:, :12], y_t), backend)


@parametrize_backends
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_lmmd_with_half_precision_inputs_computes_in_fp32(device, backend, dtype):
    z_s, y_s, z_t, p_t = make_lmmd_inputs(16, 12, 64, 2, device)
    scale = 100  # the squared distances would overflow fp16
    inputs = ((scale * z_s).to(dtype), y_s, (scale * z_t).to(dtype), p_t)
    autocast_lmmd = torch.autocast(device, dtype)(lmmd)
    assert_matches_float64(inputs, backend, gradient_tolerance=1e-2, loss_function=autocast_lmmd)


@parametrize_backends
def test_lmmd_with_large_offset_matches_float64(device, backend):
    z_s, y_s, z_t, p_t = make_lmmd_inputs(16, 12, 32, 2, device)
    assert_matches_float64((z_s + 1000, y_s, z_t + 1000, p_t), backend)


@parametrize_backends
def test_lmmd_with_class_absent_from_each_domain_matches_float64(device, backend):
    z_s, _, z_t, _ = make_lmmd_inputs(6, 4, 8, 3, device)
    y_s = torch.tensor([0, 0, 0, 1, 1, 1], device=device)
    y_t = torch.tensor([1, 1, 2, 2], device=device)
    assert_matches_float64((z_s, y_s, z_t, F.one_hot(y_t, 4).float()), backend)


@parametrize_backends
def test_lmmd_with_no_shared_class_or_identical_rows_is_zero(device, backend):
    z_s, _, z_t, _ = make_lmmd_inputs(6, 4, 8, 3, device)
    y_s = torch.tensor([0, 0, 0, 1, 1, 1], device=device)
    disjoint_y_t = torch.tensor([2, 2, 2, 3], device=device)
    identical_rows = torch.full_like(z_s, 0.1)
    for inputs in (
        (z_s, y_s, z_t, disjoint_y_t),
        (z_s, y_s, z_t, F.one_hot(disjoint_y_t).float()),
        (identical_rows, y_s, identical_rows[:4], y_s[:4]),
    ):
        loss, gradient = evaluate_loss(lmmd, *inputs, backend=backend)
        assert loss.abs() < 1e-6
        assert gradient.abs().max() < 1e-6


@parametrize_backends
@pytest.mark.parametrize("argument_index", [0, 2, 3], ids=["z_s", "z_t", "p_t"])
@pytest.mark.parametrize("has_shared_class", [True, False])
def test_lmmd_with_nan_input_returns_nan(device, backend, argument_index, has_shared_class):
    z_s, y_s, z_t, p_t = make_lmmd_inputs(6, 5, 4, 2, device)
    if not has_shared_class:
        y_s = torch.ones_like(y_s)
        p_t = p_t.sort(descending=True).values  # class 0 is the most probable in every row
    inputs = (z_s, y_s, z_t, p_t)
    inputs[argument_index][2, 0] = math.nan
    assert lmmd(*inputs, backend=backend).isnan()


@parametrize_backends
@pytest.mark.parametrize("seed", range(4))
def test_lmmd_with_random_inputs_is_positive_symmetric_and_invariant(device, backend, seed):
    torch.manual_seed(seed)
    z_s, y_s, z_t, p_t = make_lmmd_inputs(9 + seed, 14, 7, 3, device)
    loss = lmmd(z_s, y_s, z_t, p_t, backend)
    assert loss > 0
    assert lmmd(z_s, y_s, z_s, y_s, backend).abs() < 1e-5

    permutation = torch.randperm(14)
    swapped_loss = lmmd(z_t[permutation], p_t[permutation], z_s, y_s, backend)
    assert compute_relative_error(swapped_loss, loss) < 1e-5

    rotation = torch.linalg.qr(torch.randn(7, 7)).Q.to(device)
    transformed_loss = lmmd(7 * z_s @ rotation + 3, y_s, 7 * z_t @ rotation + 3, p_t, backend)
    assert compute_relative_error(transformed_loss, loss) < 1e-5


# ---- Labels and argument validation --------------------------------------------------------------


@parametrize_backends
def test_lmmd_with_differentiable_probabilities_gives_them_no_gradient(device, backend):
    z_s, y_s, z_t, p_t = make_lmmd_inputs(6, 5, 4, 2, device)
    lmmd(z_s.requires_grad_(), y_s, z_t, p_t.requires_grad_(), backend).backward()
    assert p_t.grad is None
    assert z_s.grad.any()


@parametrize_backends
def test_lmmd_with_integer_column_treats_it_as_labels(device, backend):
    z_s, y_s, z_t, p_t = make_lmmd_inputs(20, 13, 16, 2, device)
    y_t = p_t.argmax(1)
    expected = lmmd(z_s, y_s, z_t, y_t, backend)
    assert lmmd(z_s, y_s[:, None], z_t, y_t[:, None], backend) == expected
    assert lmmd(z_s, y_s[:, None], z_t, p_t, backend) == lmmd(z_s, y_s, z_t, p_t, backend)


def test_lmmd_with_float_column_raises():
    z_s, y_s, z_t, p_t = make_lmmd_inputs(20, 13, 16, 2)
    with pytest.raises(ValueError, match="y_s has one column"):
        lmmd(z_s, y_s[:, None].float(), z_t, p_t[:, :1])


@parametrize_backends
def test_lmmd_with_zero_probability_rows_assigns_them_no_class(device, backend):
    z_s, _, z_t, _ = make_lmmd_inputs(20, 12, 16, 3, device)
    y_s = torch.arange(20, device=device) % 2
    y_t = 1 + torch.arange(12, device=device) % 2
    # Class 2 is absent from the source, so zeroing its rows must not change the loss.
    masked_p_t = F.one_hot(y_t, 3) * (y_t == 1)[:, None].float()
    expected = lmmd(z_s, y_s, z_t, y_t, backend)
    assert compute_relative_error(lmmd(z_s, y_s, z_t, masked_p_t, backend), expected) < 1e-5
    assert lmmd(z_s, y_s, z_t, torch.zeros_like(masked_p_t), backend) == 0


@pytest.mark.parametrize(
    "argument_index, value, message",
    [
        (0, torch.zeros(6), "z_s"),
        (2, torch.zeros(5, 3), "z_t has 3"),
        (2, torch.zeros(0, 4), "z_t"),
        (1, torch.zeros(5, dtype=torch.long), "y_s"),
        (1, torch.zeros(6), "y_s"),
        (1, torch.full((6,), 2), "y_s has label 2"),
        (1, torch.ones(6, 3), "y_t has 2"),
        (3, -torch.ones(5, 2), "y_t has negative"),
    ],
)
def test_lmmd_with_invalid_argument_names_it(argument_index, value, message):
    inputs = make_lmmd_inputs(6, 5, 4, 2)
    inputs[argument_index] = value
    with pytest.raises(ValueError, match=message):
        lmmd(*inputs)


# ---- Compilation and backend selection -----------------------------------------------------------


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("hard_target", [False, True])
def test_lmmd_compiled_as_one_graph_matches_eager(device, hard_target):
    z_s, y_s, z_t, p_t = make_lmmd_inputs(20, 13, 16, 3, device)
    y_t = p_t.argmax(1) if hard_target else p_t
    compiler = "aot_eager" if device == "cpu" else "inductor"
    compiled_lmmd = torch.compile(lmmd, fullgraph=True, backend=compiler)
    assert_losses_match(compiled_lmmd, lmmd, (z_s, y_s, z_t, y_t))


@pytest.mark.parametrize("hard_target", [False, True])
def test_blocked_backend_with_meta_tensors_reads_no_values(hard_target):
    """A meta tensor has no values, so an operation that would synchronise a GPU fails here."""
    z_s, y_s, z_t, p_t = make_lmmd_inputs(20, 13, 16, 3, "meta")
    y_t = p_t.argmax(1) if hard_target else p_t
    loss, gradient = lmmd_module._compute_loss_and_gradient(z_s, y_s, z_t, y_t, "blocked")
    assert loss.shape == ()
    assert gradient.shape == (33, 16)


@pytest.mark.slow
@needs_triton
def test_triton_backend_in_interpreter_passes_backend_tests():
    arguments = ("-m", "pytest", "-q", __file__, "-k", "cpu-triton")
    assert " passed" in run_python(*arguments, env={"TRITON_INTERPRET": "1"})


@pytest.mark.slow
@needs_triton
@pytest.mark.parametrize(
    "capability, precision", [(75, "ieee"), (86, "ieee"), (80, "tf32x3"), (90, "tf32x3")]
)
@parametrize_tiles
def test_row_block_kernel_for_each_gpu_compiles_within_shared_memory(capability, precision, tile):
    argument_types = {
        "u": "*fp32",
        "squared_norms": "*fp32",
        "w": "*fp32",
        "c": "*i64",
        "M": "*fp32",
        "tile_losses": "*fp32",
        "row_count": "i32",
        "n": "i32",
    }
    constants = {
        "U_WIDTH": 1024,
        "W_WIDTH": 2,
        "TILE_SIZE": tile.size,
        "TILE_DEPTH": tile.depth,
        "PRECISION": precision,
    }
    pointer_alignments = {(index,): [["tt.divisibility", 16]] for index in range(6)}
    kernel = compile_kernel(
        lmmd_module._row_block_kernel,
        argument_types,
        constants,
        capability,
        tile.warp_count,
        pointer_alignments,
    )
    assert kernel.asm["cubin"]
    assert kernel.metadata.shared <= 1024 * SHARED_MEMORY_KIB[capability]
    assert ("tf32" in kernel.asm["ptx"]) == (precision == "tf32x3")


@pytest.mark.slow
@needs_triton
@pytest.mark.parametrize("capability", [80, 90])
def test_matmul_kernel_for_each_gpu_compiles_to_bf16_tensor_cores(capability):
    argument_types = dict.fromkeys(("output", "M", "u"), "*fp32")
    argument_types |= dict.fromkeys(("row_count", "n", "row_stride", "column_stride"), "i32")
    constants = {"U_WIDTH": 1024, "TILE_SIZE": MATMUL_TILE.size, "TILE_DEPTH": MATMUL_TILE.depth}
    kernel = compile_kernel(
        lmmd_module._matmul_kernel, argument_types, constants, capability, MATMUL_TILE.warp_count
    )
    assert kernel.metadata.shared <= 1024 * SHARED_MEMORY_KIB[capability]
    assert "f32.bf16.bf16" in kernel.asm["ptx"]


@needs_triton
@pytest.mark.parametrize(
    "launch_error, expected_backend",
    [(None, "triton"), (subprocess.CalledProcessError(1, "gcc"), "blocked")],
)
def test_choose_backend_on_gpu_selects_triton_only_if_it_launches(
    launch_error, expected_backend, monkeypatch
):
    launch = mock.Mock(side_effect=launch_error)
    uncached_check = lmmd_module._can_launch_triton.__wrapped__
    monkeypatch.setattr(lmmd_module, "_compute_row_block_triton", launch)
    monkeypatch.setattr(lmmd_module, "_can_launch_triton", lambda device: uncached_check("cpu"))
    assert choose_backend(torch.device("cuda")) == expected_backend
    launch.assert_called_once()


@pytest.mark.slow
@pytest.mark.parametrize("hide_triton", [False, True])
def test_lmmd_file_copied_alone_computes_gradients(tmp_path, hide_triton):
    shutil.copy(ROOT / "lmmd.py", tmp_path)
    program = f"""
import sys
if {hide_triton}:
    sys.modules["triton"] = None
import torch
import lmmd
z = torch.randn(8, 4, requires_grad=True)
y = torch.arange(8) % 2
lmmd.lmmd(z, y, z.detach() + 1, y).backward()
print(bool(z.grad.any()), lmmd.choose_backend(torch.device("cuda")))
"""
    has_triton = lmmd_module.triton is not None and not hide_triton
    expected_backend = "triton" if has_triton and torch.cuda.is_available() else "blocked"
    assert run_python("-c", program, cwd=tmp_path).split() == ["True", expected_backend]
