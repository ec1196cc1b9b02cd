"""Measure the scripts on feature files.

    python -m bench.features size 1 10
    python -m bench.features slides runs/bags/slides.csv runs/pairs

`size` times simulated cohorts of those sizes in GB (Linux only). `slides` trains the head, and then
ABMIL on its features, for every ordered pair of hospitals. It resumes, and processes with different
--seeds can share its output directory.
"""

import argparse
import tempfile
from collections.abc import Sequence
from itertools import permutations, product
from pathlib import Path

import h5py
import numpy as np

import data
from bench.runs import measure_adaptation, read_hospital_metrics, run_script
from bench.timing import measure_command, print_header, print_row

# A simulated bag is like those that TRIDENT writes for UNI, in fp16.
BAG_ROW_COUNT = 10_000
WIDTH = 1024
WINDOW_COUNT = 1000  # each bag's noise is one of this many overlapping windows of one array
MODELS = ("head", "abmil")
REGRESSION_POINTS = -3


def write_cohort(directory: Path, slide_count: int, rng: np.random.Generator) -> Path:
    """Write the bags of hospitals A and T, with two separable classes. Return the table's path."""
    noise = rng.standard_normal((BAG_ROW_COUNT + WINDOW_COUNT, WIDTH), np.float32)
    class_direction, hospital_direction = noise[:2]
    lines = ["path,hospital,label"]
    for index in range(slide_count):
        label = index % 2
        hospital_index = index // 2 % 2
        offset = 0.1 * rng.standard_normal(WIDTH)
        offset += 0.2 * (label * class_direction + hospital_index * hospital_direction)
        start = index % WINDOW_COUNT
        bag = noise[start : start + BAG_ROW_COUNT] + offset.astype(np.float32)
        with h5py.File(directory / f"{index}.h5", "w") as file:
            file["features"] = bag.astype(np.float16)
        lines.append(f"{index}.h5,{'AT'[hospital_index]},{label}")
    table = directory / "bags.csv"
    table.write_text("\n".join(lines))
    return table


def print_size_table(sizes_gb: Sequence[float]) -> None:
    """Time train_da.py and eval.py on a simulated cohort of each size."""
    print_header("Cohort, GB", "Slides", "`train_da.py`, s", "Peak GB", "`eval.py`, s", "Peak GB")
    rng = np.random.default_rng(0)
    bag_bytes = BAG_ROW_COUNT * WIDTH * np.dtype(np.float16).itemsize
    for size_gb in sizes_gb:
        slide_count = round(size_gb * 1e9 / bag_bytes)
        with tempfile.TemporaryDirectory() as directory:
            table = write_cohort(Path(directory), slide_count, rng)
            run_directory = Path(directory, "run")
            flags = ["--data", table, "--target", "T"]
            training = measure_adaptation(run_directory, "--source", "A", *flags)
            evaluation = measure_command("eval.py", run_directory, *flags)
            print_row(size_gb, slide_count, *training, *evaluation)


def train_pair(
    table: Path, source: str, target: str, recipe: str, seed: int, directory: Path
) -> None:
    """Train the head into `directory`/head, and then ABMIL into `directory`/abmil."""
    flags = ["--data", table, "--source", source, "--target", target]
    flags += ["--seed", str(seed), "--device", "cpu"]
    run_script("train_da.py", *flags, "--recipe", recipe, "--out", directory / "head")
    run_script("train_slide.py", *flags, "--run", directory / "head", "--out", directory / "abmil")


def summarise_accuracies(accuracies: np.ndarray) -> list[object]:
    """Return a row's cells, from frozen and adapted balanced accuracies (seeds, pairs, 2)."""
    frozen = 100 * accuracies[..., 0]
    adapted = 100 * accuracies[..., 1]
    gains = adapted - frozen
    seed_gains = gains.mean(1)
    deviation = f"{seed_gains.std(ddof=1):.1f}" if len(seed_gains) > 1 else "-"
    regressions = f"{(gains < REGRESSION_POINTS).sum()} of {gains.size}"
    return [frozen.mean(), adapted.mean(), f"{seed_gains.mean():+.1f}", deviation, regressions]


def print_slide_table(
    table: Path, output_directory: Path, seeds: Sequence[int], recipes: Sequence[str]
) -> None:
    """Train every ordered pair of the hospitals in `table`, and print the mean accuracies."""
    pairs = list(permutations(data.read_dataset(table), 2))
    print_header("Recipe", "Model", "Frozen", "Adapted", "Gain", "SD over seeds", "Runs below -3")
    for recipe in recipes:
        accuracies: dict[str, list[tuple[float, float]]] = {model: [] for model in MODELS}
        for seed, (source, target) in product(seeds, pairs):
            directory = output_directory / f"{recipe}_{source}_{target}_{seed}"
            train_pair(table, source, target, recipe, seed, directory)
            for model in MODELS:
                metrics = read_hospital_metrics(directory / model)[target]
                frozen_accuracy = metrics["frozen"]["balanced_accuracy"]
                accuracies[model].append((frozen_accuracy, metrics["balanced_accuracy"]))
        for model in MODELS:
            by_seed = np.reshape(accuracies[model], (len(seeds), len(pairs), 2))
            print_row(recipe, model, *summarise_accuracies(by_seed))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=("size", "slides"))
    parser.add_argument("arguments", nargs="+")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--recipes", nargs="+", default=["robust", "paper"])
    args = parser.parse_args()
    if args.part == "size":
        print_size_table([float(size_gb) for size_gb in args.arguments])
    else:
        table, output_directory = map(Path, args.arguments)
        print_slide_table(table, output_directory, args.seeds, args.recipes)


if __name__ == "__main__":
    main()
