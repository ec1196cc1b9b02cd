"""Time lmmd's forward and backward pass against the published form and a Gram-matrix version.

python -m bench.loss
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from bench.baselines import gram_lmmd, published_lmmd
from bench.timing import format_speedup, measure_command, print_header, print_row, time_alternately
from lmmd import choose_backend, lmmd

EMBEDDING_SIZE = 1024
# Row counts are per domain.
TINY_ROW_COUNT = 8
ROW_COUNTS = {"cpu": (32, 64, 256, 2048), "cuda": (32, 64, 256, 2048, 8192)}
MAX_PUBLISHED_ROW_COUNT = 256  # the published form allocates an (n, n, d) tensor
MEMORY_ROW_COUNT = 16384

LossFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
LossInputs = tuple[Tensor, Tensor, Tensor, Tensor]


def make_inputs(row_count: int, device: str) -> LossInputs:
    """Return random z_s, y_s, z_t and p_t, with two classes and `row_count` rows per domain."""
    z_s = torch.randn(row_count, EMBEDDING_SIZE, device=device, requires_grad=True)
    z_t = torch.randn(row_count, EMBEDDING_SIZE, device=device, requires_grad=True)
    y_s = torch.randint(2, (row_count,), device=device)
    p_t = torch.randn(row_count, 2, device=device).softmax(1)
    return z_s, y_s, z_t, p_t


def run_forward_backward(loss_function: LossFunction, inputs: LossInputs) -> None:
    """Compute the loss of `inputs` and its gradients with respect to both embeddings."""
    z_s, y_s, z_t, p_t = inputs
    torch.autograd.grad(loss_function(z_s, y_s, z_t, p_t), (z_s, z_t))


def measure_extra_gb(device: str) -> float:
    """Return lmmd's peak memory on `device` in GB, excluding the embeddings and their gradients."""
    if device == "cpu":
        peak_gb = _measure_process_gb(MEMORY_ROW_COUNT) - _measure_process_gb(TINY_ROW_COUNT)
    else:
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        run_forward_backward(lmmd, make_inputs(MEMORY_ROW_COUNT, device))
        peak_gb = (torch.cuda.max_memory_allocated() - initial_bytes) / 1e9
    embedding_bytes = 2 * MEMORY_ROW_COUNT * EMBEDDING_SIZE * torch.float32.itemsize
    return peak_gb - 2 * embedding_bytes / 1e9


def _measure_process_gb(row_count: int) -> float:
    """Return the peak resident GB of a new process that runs lmmd once on the CPU."""
    program = (
        "from bench.loss import lmmd, make_inputs, run_forward_backward\n"
        f"run_forward_backward(lmmd, make_inputs({row_count}, 'cpu'))"
    )
    _, peak_gb = measure_command("-c", program)
    return peak_gb


def main(tiny: bool = False) -> None:
    """Print the timing table and the memory use. `tiny` times one small input on the CPU."""
    device = "cuda" if torch.cuda.is_available() and not tiny else "cpu"
    baselines: dict[str, LossFunction] = {"published": published_lmmd, "Gram": gram_lmmd}
    if device == "cuda":
        baselines["compiled Gram"] = torch.compile(gram_lmmd, dynamic=False)
    backend = choose_backend(torch.device(device))
    print_header("Rows per domain", f"{backend}, ms", *(f"Against {name}" for name in baselines))

    row_counts = (TINY_ROW_COUNT,) if tiny else ROW_COUNTS[device]
    for row_count in row_counts:
        inputs = make_inputs(row_count, device)
        functions = {"lmmd": partial(run_forward_backward, lmmd, inputs)}
        for name, baseline in baselines.items():
            if name != "published" or row_count <= MAX_PUBLISHED_ROW_COUNT:
                functions[name] = partial(run_forward_backward, baseline, inputs)
        times = time_alternately(functions)
        speedups = [format_speedup(times, name, "lmmd") for name in baselines]
        print_row(row_count, 1000 * times["lmmd"], *speedups)

    if not tiny:
        extra_gb = measure_extra_gb(device)
        total_rows = 2 * MEMORY_ROW_COUNT
        print(f"\n{total_rows} rows: {extra_gb:.2f} GB beyond the inputs and their gradients")


if __name__ == "__main__":
    main()
