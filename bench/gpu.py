"""Run every GPU test and benchmark. It needs no download and no data.

python -m bench.gpu                  # all parts
python -m bench.gpu loss memory      # any of: tests loss step slides memory
python -m bench.gpu --tiny           # test the benchmarks on a CPU, at sizes too small to measure
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch

from bench import loss, slides, step
from bench.baselines import build_random_encoder
from bench.runs import run_script
from bench.synthetic import write_patches
from bench.timing import ROOT, measure_seconds, print_header, print_row
from inputs import demo
from runtime.config import Settings

PARTS = ("tests", "loss", "step", "slides", "memory")
STEP_EPOCH_COUNTS = {"uni": 8, "conch-v1.5": 2}  # a round then takes about a second
PATCHES_PER_HOSPITAL = 300
MEMORY_STEP_COUNT = 200
STEPS_PER_EPOCH = 10  # 300 patches, 32 at a time
MEMORY_FLAGS = ("--cache-gb", 3, "--activation-gb", 4)  # the defaults on a 12 GB GPU


def measure_training(
    preset: str, directory: Path, epoch_count: int, tiny: bool = False
) -> tuple[float, float]:
    """Return the seconds and peak reserved GPU memory in GB of train_da.py, with random weights.

    It uses --recipe paper, because the default recipe may train nothing on random embeddings.

    Args:
        preset: The encoder's architecture.
        directory: Where to write the weights, the patches and the run.
        epoch_count: The number of epochs, each of STEPS_PER_EPOCH steps.
        tiny: Use a small encoder and 8 patches per hospital, and report 0 GB.
    """
    weights_file = directory / "weights.bin"
    architecture = step.TINY_ARCHITECTURE if tiny else {}
    build_random_encoder(preset, weights_file, **architecture)
    write_patches(directory / "data", ("A", "B"), 8 if tiny else PATCHES_PER_HOSPITAL, 224)

    flags = ["--data", directory / "data", "--source", "A", "--target", "B"]
    flags += ["--model", preset, "--weights", weights_file, "--out", directory / preset]
    options = ["--recipe", "paper", "--epochs", epoch_count, *MEMORY_FLAGS]
    train_model = partial(run_script, "train_da.py", *flags, *options)
    if tiny:
        return measure_seconds(partial(train_model, "--img-size", 32)), 0.0
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    seconds = measure_seconds(train_model)
    return seconds, torch.cuda.max_memory_reserved() / 1e9


def print_step_tables(presets: Sequence[str], tiny: bool) -> None:
    """Run bench.step on each encoder in `presets`."""
    for preset in presets:
        if tiny:
            settings = Settings(epochs=1, img_size=32)
            step.print_step_table([preset], settings, steps_per_epoch=1, rounds=1)
        else:
            settings = Settings(epochs=STEP_EPOCH_COUNTS[preset], compile=True)
            step.print_step_table([preset], settings, steps_per_epoch=5, rounds=2)


def print_memory_table(presets: Sequence[str], directory: Path, tiny: bool) -> None:
    """Train each encoder in `presets` for MEMORY_STEP_COUNT steps."""
    epoch_count = 2 if tiny else MEMORY_STEP_COUNT // STEPS_PER_EPOCH
    title = f"`train_da.py --recipe paper --epochs {epoch_count}`, with a 12 GB GPU's budgets"
    print_header(title, "Start to finish, s", "Peak GB reserved")
    for preset in presets:
        print_row(preset, *measure_training(preset, directory, epoch_count, tiny))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=PARTS)
    parser.add_argument("--tiny", action="store_true")
    args = parser.parse_args()
    if not args.tiny and not torch.cuda.is_available():
        sys.exit("error: this needs a CUDA GPU. On a CPU, run bench.loss and bench.step")
    device_name = "CPU" if args.tiny else torch.cuda.get_device_name()
    print(f"{device_name}, torch {torch.__version__}", flush=True)
    presets = ["dino-s"] if args.tiny else ["uni", "conch-v1.5"]

    test_exit_code = 0
    if "tests" in args.parts and not args.tiny:
        command = [sys.executable, "-m", "pytest", "-q", "-k", "cuda"]
        test_exit_code = subprocess.call(command, cwd=ROOT)
    if "loss" in args.parts:
        loss.main(args.tiny)
    if "step" in args.parts:
        print_step_tables(presets, args.tiny)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        if "slides" in args.parts:
            image = demo.simulate_patch("h1", 1, np.random.default_rng(0)).resize((720, 720))
            patches_per_side = 3 if args.tiny else 80
            slides.print_embedding_table(image, presets[0], patches_per_side, directory, args.tiny)
        if "memory" in args.parts:
            print_memory_table(presets, directory, args.tiny)
    if test_exit_code:
        sys.exit("The tests FAILED")


if __name__ == "__main__":
    main()
