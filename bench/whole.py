"""Time the whole default train_da.py against timm + peft on the paper's 50 epochs.

    python -m bench.whole ../shared/data/colon glas lc25000

The encoder is dino-s at 224 px. The baseline's 50 epochs take over an hour on two cores, so its
time is extrapolated from three steps, and excludes start-up, decoding and prediction. It is an
error if the default recipe does not adapt to the target.
"""

import math
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import timm
import torch

import data
from bench.baselines import add_peft_lora
from bench.runs import measure_adaptation, read_hospital_metrics
from bench.step import ROWS_PER_DOMAIN, create_baseline_trainer
from bench.timing import measure_seconds, print_header, print_row
from data import Sample
from runtime.config import PAPER_EPOCHS, ROBUST_LORA_STEPS
from runtime.device import list_fast_precisions

LARGE_TARGET = "larger"  # the name of the hospital that holds ten copies of the target


def measure_baseline_step() -> float:
    """Return the seconds of one step of timm + peft, in fp32."""
    encoder = timm.create_model("hf_hub:timm/vit_small_patch16_224.dino", pretrained=True)
    f = add_peft_lora(encoder, depth=12)
    x = torch.randn(2 * ROWS_PER_DOMAIN, 3, 224, 224)
    y = torch.arange(ROWS_PER_DOMAIN) % 2
    train_step = create_baseline_trainer(f, 384, x, y, torch.float32)
    train_step()  # warm-up
    return measure_seconds(train_step, call_count=3)


def write_copies(samples: Sequence[Sample], copy_count: int, directory: Path) -> None:
    """Write `copy_count` copies of each patch. All but the first are rotated and cropped."""
    for index, sample in enumerate(list(samples) * copy_count):
        copy_index = index // len(samples)
        image = data.open_image(sample.file)
        if copy_index > 0:
            image = image.rotate(90 * copy_index).crop((copy_index, copy_index, *image.size))
        (directory / sample.label).mkdir(parents=True, exist_ok=True)
        image.save(directory / sample.label / f"{index}.png", compress_level=1)


def main() -> None:
    location, source, target = sys.argv[1:]
    hospitals = data.read_dataset(location)
    largest_size = max(len(hospitals[source]), len(hospitals[target]))
    paper_step_count = PAPER_EPOCHS * math.ceil(largest_size / ROWS_PER_DOMAIN)
    baseline_seconds = paper_step_count * measure_baseline_step()
    print_header("Command", "Steps", "Precision", "s", "Against timm + peft", "Frozen", "Adapted")
    print_row("timm + peft", paper_step_count, "fp32", baseline_seconds, "", "", "")

    precisions = list_fast_precisions(torch.device("cpu"))
    runs = [("`train_da.py`", target, precision) for precision in precisions]
    runs.append(("With ten times the target", LARGE_TARGET, precisions[-1]))
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        shutil.copytree(Path(location, source), root / source)
        write_copies(hospitals[target], 1, root / target)
        write_copies(hospitals[target], 10, root / LARGE_TARGET)
        for title, hospital, precision in runs:
            flags = ["--data", root, "--source", source, "--target", hospital, "--model", "dino-s"]
            flags += ["--device", "cpu", "--precision", precision, "--overwrite"]
            seconds, _ = measure_adaptation(root / "run", *flags)
            metrics = read_hospital_metrics(root / "run")[hospital]
            accuracies = [100 * each["balanced_accuracy"] for each in (metrics["frozen"], metrics)]
            speedup = f"{baseline_seconds / seconds:.1f}x" if hospital == target else ""
            print_row(title, ROBUST_LORA_STEPS, precision, seconds, speedup, *accuracies)


if __name__ == "__main__":
    main()
