"""Timing functions against each other in one process, measuring commands, and printing tables."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import median

import torch

ROOT = Path(__file__).parents[1]

MIN_MEASUREMENT_SECONDS = 0.1  # a faster function is called repeatedly in one measurement
POLL_INTERVAL_SECONDS = 0.02
MAX_ERROR_LOG_CHARACTERS = 2000


def measure_seconds(function: Callable[[], object], call_count: int = 1) -> float:
    """Return the mean wall-clock seconds of `call_count` calls, including their CUDA work."""
    uses_cuda = torch.cuda.is_initialized()
    if uses_cuda:
        torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(call_count):
        function()
    if uses_cuda:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / call_count


def time_alternately(
    functions: Mapping[str, Callable[[], object]], rounds: int = 5, warm_up: bool = True
) -> dict[str, float]:
    """Time `functions` in round-robin order, so that drift in machine speed affects all equally.

    Args:
        functions: The functions to compare, by name.
        rounds: The number of measurements of each function.
        warm_up: Call each function before measuring it, and omit one that runs out of GPU memory.

    Returns:
        The median seconds per call, by name.
    """
    call_counts = {}
    for name, function in functions.items():
        try:
            call_counts[name] = _calibrate_call_count(function) if warm_up else 1
        except torch.OutOfMemoryError:
            print(f"{name}: out of memory", file=sys.stderr)
    measurements: dict[str, list[float]] = {name: [] for name in call_counts}
    for _ in range(rounds):
        for name, call_count in call_counts.items():
            measurements[name].append(measure_seconds(functions[name], call_count))
    return {name: median(seconds) for name, seconds in measurements.items()}


def _calibrate_call_count(function: Callable[[], object]) -> int:
    """Warm up `function`, and return the number of calls for one measurement."""
    seconds = measure_seconds(function)
    if seconds < MIN_MEASUREMENT_SECONDS or torch.cuda.is_initialized():
        seconds = measure_seconds(function)  # the first call includes one-time setup
    return max(1, int(MIN_MEASUREMENT_SECONDS / seconds))


def measure_command(*arguments: object) -> tuple[float, float]:
    """Run `python *arguments` in ROOT, and return its seconds and peak resident GB. Linux only.

    Raises:
        RuntimeError: The command failed. The message is the end of its output.
    """
    command = [sys.executable, *map(str, arguments)]
    start = time.perf_counter()
    peak_kib = 0
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log)
        while process.poll() is None:  # getrusage would include the parent process's peak
            status = Path(f"/proc/{process.pid}/status").read_text()
            match = re.search(r"VmHWM:\s*(\d+)", status)
            if match:
                peak_kib = int(match[1])
            time.sleep(POLL_INTERVAL_SECONDS)
        if process.returncode:
            log.seek(0)
            raise RuntimeError(log.read()[-MAX_ERROR_LOG_CHARACTERS:])
    return time.perf_counter() - start, peak_kib * 1024 / 1e9


def print_header(*titles: str) -> None:
    """Start a Markdown table whose columns have these `titles`."""
    print()
    print_row(*titles)
    print_row(*("---" for _ in titles))


def print_row(*cells: object) -> None:
    """Print and flush one row of a Markdown table."""
    line = " | ".join(_format_cell(cell) for cell in cells)
    print(f"| {line} |", flush=True)


def _format_cell(cell: object) -> str:
    if not isinstance(cell, float):
        return str(cell)
    return f"{cell:.3g}" if cell < 100 else f"{cell:.0f}"


def format_speedup(times: Mapping[str, float], baseline: str, candidate: str = "ours") -> str:
    """Format times[baseline] / times[candidate] as "2.50x", or as "-" if either key is missing."""
    if baseline not in times or candidate not in times:
        return "-"
    return f"{times[baseline] / times[candidate]:.2f}x"
