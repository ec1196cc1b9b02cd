"""Trains and exports a run, and compares other libraries' embeddings with its predictions."""

import json

from helpers import compute_relative_error, read_probabilities, read_table, run_script
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file

# The learning rates are high, so that LoRA changes the predictions measurably.
TRAIN_COMMAND = (
    "train_da.py --source A --target B --epochs 1 --batch-size 12 --rank 4 "
    "--lr-lora 0.05 --lr 0.02 --recipe paper --device cpu"
)


def train_and_export(patches, run_directory, base_model, image_size, spec):
    """Adapt `base_model` with the `--spec` fields in `spec`, and return the export's directory."""
    spec_json = json.dumps(spec, separators=(",", ":"))  # spaces would split the argument
    encoder_args = ("--model", base_model, f"--img-size {image_size} --spec {spec_json}")
    run_script(TRAIN_COMMAND, *encoder_args, "--data", patches, "--out", run_directory)
    run_script("export.py", run_directory)
    export_directory = run_directory / "merged"
    with safe_open(export_directory / "classifier.safetensors", "pt") as file:
        assert json.loads(file.metadata()["classes"]) == ["normal", "stroma", "tumour"]
    return export_directory


def open_target_images(run_directory):
    """In the order of predictions.csv."""
    return [Image.open(row["path"]) for row in read_table(run_directory / "predictions.csv")]


def compute_prediction_error(z, run_directory):
    """The relative error of the exported classifier on z (n, d), against predictions.csv."""
    classifier = load_file(run_directory / "merged/classifier.safetensors")
    logits = z @ classifier["weight"].T + classifier["bias"]
    return compute_relative_error(logits.softmax(1), read_probabilities(run_directory))
