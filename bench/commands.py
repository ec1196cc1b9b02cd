"""Measure the time and peak memory of whole commands, on simulated data and random weights.

python -m bench.commands each        # every command, on a small and a large input
python -m bench.commands scaling     # 3,000 to 30,000 patches a hospital, and predicting 100,000
python -m bench.commands cohort      # up to 1,000 slides, and a map of 100,000 patches
python -m bench.commands full-size   # one step of --recipe paper, at the sizes of UNI and CONCH

Linux only. It is an error if the default recipe keeps the frozen probe, and so trains nothing.
"""

import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageEnhance

from bench.baselines import build_random_encoder
from bench.runs import measure_adaptation, require_adapted
from bench.synthetic import write_patches, write_slide
from bench.timing import measure_command, print_header, print_row
from inputs import demo

PAIR = ("--source", "A", "--target", "B")
DARK_CLASS_BRIGHTNESS = 0.3

EACH_SIZES = {"small": (32, 1024), "large": (320, 4096)}  # patches per hospital, and a slide's side
EACH_STEP_COUNT = 20
SCALING_RUNS = ((3000, 4), (30_000, 4), (30_000, 0.05))  # patches per hospital, and --cache-gb
PREDICTED_PATCH_COUNTS = (10_000, 100_000)
COHORT_SLIDE_COUNTS = (100, 1000)
MAP_PATCHES_PER_SIDE = (100, 316)
FULL_SIZE_PRESETS = ("uni", "conch-v1.5")


# ---- Inputs --------------------------------------------------------------------------------------


def write_separable_patches(root: Path, hospitals: Sequence[str], count: int, side: int) -> None:
    """`write_patches`, with one class darkened so that random weights separate the classes."""
    for path in write_patches(root, hospitals, count, side):
        if path.parent.name == demo.CLASSES[1]:
            with Image.open(path) as image:
                darkened = ImageEnhance.Brightness(image).enhance(DARK_CLASS_BRIGHTNESS)
            darkened.save(path)


def simulate_texture(slide_index: int) -> Image.Image:
    """Return the image that a slide repeats. Its class is `slide_index` modulo 2."""
    return demo.simulate_patch("h1", slide_index % 2, np.random.default_rng(slide_index))


def write_annotated_slides(directory: Path, side: int) -> Path:
    """Write four slides each of A, which is annotated, and of B. Return the table's path."""
    regions = []
    for label, left in zip(demo.CLASSES, (0, side // 2)):
        right = left + side // 2
        ring = [[left, 0], [right, 0], [right, side], [left, side], [left, 0]]
        geometry = {"type": "Polygon", "coordinates": [ring]}
        regions.append({"geometry": geometry, "properties": {"classification": label}})
    (directory / "regions.geojson").write_text(json.dumps(regions))

    lines = ["path,hospital,label,annotations"]
    for index, hospital in enumerate("AAAABBBB"):
        write_slide(directory / f"{index}.svs", simulate_texture(index), (side, side), 0.25, (1, 4))
        annotations = "regions.geojson" if hospital == "A" else ""
        lines.append(f"{index}.svs,{hospital},{demo.CLASSES[index % 2]},{annotations}")
    table = directory / "slides.csv"
    table.write_text("\n".join(lines))
    return table


def write_tiny_encoder(directory: Path) -> list[object]:
    """Write an encoder that is too small to hide any superlinear cost, and return its flags."""
    weights_file = directory / "weights.bin"
    build_random_encoder("dino-s", weights_file, img_size=32, patch_size=8, embed_dim=192, depth=2)
    spec = {
        "heads": 3,
        "act": "gelu",
        "size": 32,
        "resize": 32,
        "mean": [0.5] * 3,
        "std": [0.5] * 3,
    }
    return ["--model", weights_file, "--spec", json.dumps(spec)]


# ---- Benchmarks ----------------------------------------------------------------------------------


def list_commands(
    root: Path, table: Path, weights_file: Path, run: Path
) -> dict[str, Sequence[object]]:
    """Return each command's arguments by its title, in an order in which they can run.

    `root` holds the patches, and `table` lists the slides. The default train_da.py writes to `run`,
    and the other output directories are beside it.
    """
    encoder = ["--model", "dino-s", "--weights", weights_file, "--img-size", 112]
    training = ["--data", root, *encoder, "--steps", EACH_STEP_COUNT]
    study = ["--data", root, *encoder, "--hospitals", "A", "B", "--protocols", "da"]
    study += ["--methods", "macenko", "lmmd", "--epochs", 2]
    probe_only = [*PAIR, *training, "--adapter", "none"]
    unseen_patches = ["--data", root, "--target", "C"]
    annotated_slides = ["--data", table, "--target", "A"]
    target_slides = ["--data", table, "--target", "B"]
    slide_run = f"{run}_slides"
    flags: dict[str, Sequence[object]] = {
        "train_da.py --help": ["--help"],
        "train_da.py": [*PAIR, *training, "--out", run],
        "train_da.py --adapter none": [*probe_only, "--out", f"{run}_none"],
        "train_dg.py": ["--source", "A", "C", *training, "--out", f"{run}_dg"],
        "eval.py": [run, *unseen_patches],
        "embed.py": ["--run", run, *unseen_patches, "--out", run / "z.npz"],
        "export.py": [run],
        "figures.py": [run],
        "sample_patches.py": [*target_slides, "--out", f"{run}_sampled"],
        "sample_patches.py, annotated": [*annotated_slides, "--out", f"{run}_annotated"],
        "eval.py, maps": [run, *target_slides],
        "train_slide.py": [*PAIR, "--data", table, "--run", run, "--out", slide_run],
        "eval.py, slides": [slide_run, *target_slides],
        "reproduce.py": [*study, "--out", f"{run}_study"],
        "tables.py": [f"{run}_study"],
    }
    scripts = {title: title.split()[0].rstrip(",") for title in flags}
    return {title: [scripts[title], *flags[title]] for title in flags}


def measure_each_command(directory: Path) -> None:
    """Time every command on each of EACH_SIZES."""
    weights_file = directory / "weights.bin"
    build_random_encoder("dino-s", weights_file)
    cells: dict[str, list[str]] = {}
    for name, (patch_count, slide_side) in EACH_SIZES.items():
        root = directory / name
        run_directory = directory / f"{name}_run"
        write_separable_patches(root, ("A", "B", "C"), patch_count, 224)
        table = write_annotated_slides(root, slide_side)
        for title, arguments in list_commands(root, table, weights_file, run_directory).items():
            seconds, _ = measure_command(*arguments)
            cells.setdefault(title, []).append(f"{seconds:.1f}")
        require_adapted(run_directory)
    print_header("Command", "Small, s", "Large, s")
    for title, row_cells in cells.items():
        print_row(f"`{title}`", *row_cells)


def measure_patch_scaling(directory: Path) -> None:
    """Measure training and prediction on growing numbers of patches."""
    encoder = write_tiny_encoder(directory)
    print_header("Patches a hospital", "Cache budget, GB", "Whole run, s", "Peak GB")
    for patch_count, cache_gb in SCALING_RUNS:
        root = directory / f"training_{patch_count}"
        write_separable_patches(root, ("A", "B"), patch_count, 32)
        run_directory = directory / f"run_{patch_count}_{cache_gb}"
        flags = [*PAIR, "--data", root, *encoder, "--cache-gb", cache_gb]
        print_row(patch_count, cache_gb, *measure_adaptation(run_directory, *flags))

    print_header("Patches predicted", "s", "Peak GB")
    for patch_count in PREDICTED_PATCH_COUNTS:
        root = directory / f"prediction_{patch_count}"
        write_patches(root, ("T",), patch_count, 32)
        flags = ["--data", root, "--target", "T", "--out", directory / f"eval_{patch_count}"]
        print_row(patch_count, *measure_command("eval.py", run_directory, *flags))


def measure_slide_scaling(directory: Path) -> None:
    """Measure training and maps on growing numbers of slides, and maps of growing slides."""
    root = directory / "patches"
    run_directory = directory / "run"
    write_separable_patches(root, ("A", "B"), 32, 32)
    encoder = write_tiny_encoder(directory)
    measure_adaptation(run_directory, *PAIR, "--data", root, *encoder, "--steps", 2)

    def measure_maps(table: Path, hospital: str) -> tuple[float, float]:
        flags = ["--data", table, "--target", hospital, "--out", directory / f"maps_{table.stem}"]
        return measure_command("eval.py", run_directory, *flags)

    print_header("Slides", "`train_slide.py`, s", "Peak GB", "`eval.py`, maps, s", "Peak GB")
    lines: list[str] = []
    for slide_count in COHORT_SLIDE_COUNTS:
        for index in range(len(lines), slide_count):  # a cohort extends the previous one
            image = simulate_texture(index)
            write_slide(directory / f"{index}.svs", image, (2048, 2048), 0.25, (1, 4))
            lines.append(f"{index}.svs,{'AB'[index // 2 % 2]},{demo.CLASSES[index % 2]}")
        table = directory / f"{slide_count}.csv"
        table.write_text("\n".join(["path,hospital,label", *lines]))
        flags = [*PAIR, "--data", table, "--run", run_directory]
        flags += ["--out", directory / f"slides_{slide_count}"]
        training = measure_command("train_slide.py", *flags)
        print_row(slide_count, *training, *measure_maps(table, "B"))

    print_header("Patches in one slide", "`eval.py`, a map, s", "Peak GB")
    for patches_per_side in MAP_PATCHES_PER_SIDE:
        side = 256 * patches_per_side
        path = directory / f"large_{patches_per_side}.svs"
        write_slide(path, image, (side, side), 0.5, (1, 4, 16, 64))
        table = path.with_suffix(".csv")
        table.write_text(f"path,hospital\n{path.name},T")
        print_row(patches_per_side**2, *measure_maps(table, "T"))


def measure_full_size(directory: Path) -> None:
    """Measure a run of one step, on 32 + 32 patches, for each of FULL_SIZE_PRESETS.

    It uses --recipe paper: at their initial LayerScale, these encoders nearly ignore the input.
    """
    root = directory / "patches"
    weights_file = directory / "weights.bin"
    write_patches(root, ("A", "B"), 32, 448)
    print_header("Architecture", "Whole run, s", "Peak GB")
    for preset in FULL_SIZE_PRESETS:
        build_random_encoder(preset, weights_file)
        flags = [*PAIR, "--data", root, "--model", preset, "--weights", weights_file]
        flags += ["--precision", "bf16", "--recipe", "paper", "--epochs", "1"]
        print_row(preset, *measure_adaptation(directory / preset, *flags))


def main() -> None:
    parts = {
        "each": measure_each_command,
        "scaling": measure_patch_scaling,
        "cohort": measure_slide_scaling,
        "full-size": measure_full_size,
    }
    if len(sys.argv) != 2 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    torch.manual_seed(0)  # whether the default recipe adapts depends on the random weights
    with tempfile.TemporaryDirectory() as directory:
        parts[sys.argv[1]](Path(directory))


if __name__ == "__main__":
    main()
