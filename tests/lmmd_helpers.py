"""Inputs, backends and assertions for the tests of lmmd.py."""

import os

import pytest
import torch
from helpers import compute_relative_error

import lmmd

# The Triton kernel runs on a GPU, or on the CPU in a process that sets TRITON_INTERPRET=1.
IS_TRITON_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def list_backends():
    """Return the (device, backend) pairs that this process can run."""
    if IS_TRITON_INTERPRETED:
        return [("cpu", "triton")]
    backends = [("cpu", "blocked"), ("cpu", "plain")]
    if torch.cuda.is_available():
        backends.append(("cuda", "blocked"))
        if lmmd.triton is not None:
            backends.append(("cuda", "triton"))
    return backends


DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
parametrize_backends = pytest.mark.parametrize("device, backend", list_backends())
parametrize_fused_backends = pytest.mark.parametrize(
    "device, backend",
    [(device, backend) for device, backend in list_backends() if backend != "plain"],
)
needs_triton = pytest.mark.skipif(lmmd.triton is None, reason="needs Triton")


def make_lmmd_inputs(n_s, n_t, d, class_count, device="cpu"):
    """Return the list [z_s, y_s, z_t, p_t] of random inputs, with a shifted and scaled target."""
    z_s = torch.randn(n_s, d)
    z_t = 0.5 + 1.3 * torch.randn(n_t, d)
    y_s = torch.randint(class_count, (n_s,))
    p_t = (2 * torch.randn(n_t, class_count)).softmax(1)
    return [tensor.to(device) for tensor in (z_s, y_s, z_t, p_t)]


def evaluate_loss(loss_function, z_s, y_s, z_t, y_t, **options):
    """Return the loss and its gradient (n_s + n_t, d), on the CPU."""
    upstream_gradient = -2.5  # not 1, to detect a backward pass that ignores it
    z_s = z_s.detach().requires_grad_()
    z_t = z_t.detach().requires_grad_()
    loss = loss_function(z_s, y_s, z_t, y_t, **options)
    gradients = torch.autograd.grad(upstream_gradient * loss, (z_s, z_t))
    return loss.detach().cpu(), torch.cat(gradients).cpu() / upstream_gradient


def assert_matches_float64(inputs, backend, gradient_tolerance=2e-5, loss_function=lmmd.lmmd):
    """Assert that the loss is an fp32 scalar, and matches the plain backend in float64."""
    z_s, y_s, z_t, y_t = (tensor.cpu() for tensor in inputs)
    expected_loss, expected_gradient = evaluate_loss(
        lmmd.lmmd, z_s.double(), y_s, z_t.double(), y_t, backend="plain"
    )
    loss, gradient = evaluate_loss(loss_function, *inputs, backend=backend)
    assert loss.shape == ()
    assert loss.dtype == torch.float32
    assert compute_relative_error(loss, expected_loss) < 2e-5
    assert compute_relative_error(gradient, expected_gradient) < gradient_tolerance


def assert_losses_match(actual_function, expected_function, inputs):
    """Assert that two loss functions give the same value and gradient on `inputs`."""
    actual_loss, actual_gradient = evaluate_loss(actual_function, *inputs)
    expected_loss, expected_gradient = evaluate_loss(expected_function, *inputs)
    assert compute_relative_error(actual_loss, expected_loss) < 1e-5
    assert compute_relative_error(actual_gradient, expected_gradient) < 1e-5


def compile_kernel(kernel, argument_types, constants, capability, warp_count, attributes=None):
    """Compile a Triton kernel for a CUDA compute capability, such as 90. It needs no GPU."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, compile

    signature = argument_types | dict.fromkeys(constants, "constexpr")
    source = ASTSource(kernel, signature, constants, attributes)
    target = GPUTarget("cuda", capability, warp_size=32)
    return compile(source, target=target, options={"num_warps": warp_count})
