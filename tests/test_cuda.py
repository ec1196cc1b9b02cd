"""Tests that need a GPU. Other files have CUDA cases too, and `pytest -k cuda` runs them all."""

import pytest
import torch
from helpers import compute_relative_error, read_json, read_log, run_python, run_script
from lmmd_helpers import evaluate_loss, make_lmmd_inputs
from simulation import make_samples

from bench.gpu import measure_training
from bench.loss import measure_extra_gb
from encoders.embedding_source import load_embedding_source
from lmmd import lmmd, lmmd_plain
from runtime.config import Settings

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("has_hard_labels", [False, True])
def test_lmmd_replayed_in_cuda_graph_equals_plain_backend(has_hard_labels):
    def make_inputs():
        z_s, y_s, z_t, p_t = make_lmmd_inputs(40, 33, 96, 3, "cuda")
        y_t = p_t.argmax(1) if has_hard_labels else p_t
        return z_s.requires_grad_(), y_s, z_t.requires_grad_(), y_t

    def compute_loss_and_gradients(inputs, backend="auto"):
        z_s, y_s, z_t, y_t = inputs
        loss = lmmd(z_s, y_s, z_t, y_t, backend)
        return loss.detach(), *torch.autograd.grad(loss, (z_s, z_t))

    static_inputs = make_inputs()
    new_inputs = make_inputs()
    side_stream = torch.cuda.Stream()
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):  # compiles the kernel before the capture
        compute_loss_and_gradients(static_inputs)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # a host synchronisation would fail the capture
        outputs = compute_loss_and_gradients(static_inputs)

    for static_input, new_input in zip(static_inputs, new_inputs):
        static_input.data.copy_(new_input)
    graph.replay()
    for actual, expected in zip(outputs, compute_loss_and_gradients(new_inputs, "plain")):
        assert compute_relative_error(actual, expected) < 1e-4


def test_lmmd_with_32768_rows_needs_under_1_gb():
    assert measure_extra_gb("cuda") < 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    ["--recipe robust", "--recipe paper", "--precision fp16", "--adapter head", "--compile"],
)
def test_train_da_on_gpu_trains_and_fits_source(patches, fast_training_args, flags, tmp_path):
    command = "train_da.py --source A --target B --data", patches, *fast_training_args
    run_script(*command, "--device cuda --epochs 8", flags, "--out", tmp_path)
    assert len(read_log(tmp_path)) == 8  # it is empty if the default recipe keeps the probe
    assert read_json(tmp_path / "metrics.json")["hospitals"]["A"]["balanced_accuracy"] > 0.9


def test_lmmd_called_repeatedly_before_backward_keeps_each_result():
    row_counts = (40, 40, *range(41, 52), 40)  # more shapes than MAX_CUDA_GRAPH_COUNT
    cases = [make_lmmd_inputs(n_s, 33, 96, 3, "cuda") for n_s in row_counts]
    losses = [lmmd(z_s.requires_grad_(), y_s, z_t, p_t) for z_s, y_s, z_t, p_t in cases]
    sum(losses).backward()
    for loss, (z_s, y_s, z_t, p_t) in zip(losses, cases):
        expected_loss = lmmd(z_s, y_s, z_t, p_t, backend="plain")
        (expected_gradient,) = torch.autograd.grad(expected_loss, z_s)
        assert compute_relative_error(loss, expected_loss) < 1e-4
        assert compute_relative_error(z_s.grad, expected_gradient) < 1e-4


@pytest.mark.slow
def test_lmmd_without_c_compiler_uses_blocked_backend(tmp_path):
    program = """
import torch
import lmmd
z = torch.randn(8, 4).cuda()
y = torch.arange(8).cuda() % 2
print(bool(lmmd.lmmd(z, y, z + 1, y) > 0), lmmd.choose_backend(z.device))
"""
    stdout = run_python("-c", program, env={"CC": "false", "TRITON_CACHE_DIR": str(tmp_path)})
    assert stdout.split() == ["True", "blocked"]


def test_token_cache_over_gpu_budget_stores_tokens_on_host(encoder, patches):
    samples = make_samples(sorted(patches.glob("A/*/*")))
    large = load_embedding_source(None, Settings(str(encoder), cache_gb=1))
    small = load_embedding_source(None, Settings(str(encoder), cache_gb=1e-5))
    batches = [samples[:20], samples[10:], samples[::-2]] * 2
    token_pairs = zip(large.iterate_tokens(batches), small.iterate_tokens(batches), strict=True)
    for large_tokens, small_tokens in token_pairs:
        assert compute_relative_error(large_tokens, small_tokens) < 1e-2
    assert len(large.token_cache.on_device) == 36
    assert len(small.token_cache.on_device) == 6
    assert len(small.token_cache.on_host) == 12


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["uni", "conch-v1.5"])
def test_train_da_with_paper_batch_fits_in_12_gb(preset, tmp_path):
    _, peak_gb = measure_training(preset, tmp_path, epoch_count=1)
    print(f"{preset}: {peak_gb:.1f} GB at the peak")
    assert peak_gb < 11.5  # the remainder is for the CUDA context


# With a large `class_distance`, the gradient's two terms nearly cancel.
@pytest.mark.parametrize("class_distance", [0, 30])
@pytest.mark.parametrize("n_s, n_t, d", [(1025, 1024, 7), (2048, 2048, 1024), (4001, 2500, 390)])
def test_lmmd_with_large_batch_gives_gradient_of_float64(n_s, n_t, d, class_distance):
    y = torch.randint(3, (n_s + n_t,), device="cuda")
    z = torch.randn(len(y), d, device="cuda") + class_distance * torch.randn(3, d, device="cuda")[y]
    z[n_s:] += 0.3
    z_s, z_t = z.split([n_s, n_t])
    y_s, y_t = y.split([n_s, n_t])
    _, actual = evaluate_loss(lmmd, z_s, y_s, z_t, y_t)
    _, expected = evaluate_loss(lmmd_plain, z_s.double(), y_s, z_t.double(), y_t)
    assert compute_relative_error(actual, expected) < 1e-4
