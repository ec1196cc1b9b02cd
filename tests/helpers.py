"""Helpers shared by the tests: running commands, and writing and reading their files."""

import contextlib
import csv
import io
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared" / "data"
needs_data = pytest.mark.skipif(not SHARED.is_dir(), reason="needs ../shared/data")

# ---- Models and inputs ---------------------------------------------------------------------------

TINY = {
    "img_size": 32,
    "patch_size": 8,
    "embed_dim": 48,
    "depth": 4,
    "num_heads": 2,
    "init_values": 1.0,
}


def build_tiny_timm_model():
    return timm.create_model("vit_tiny_patch16_224", num_classes=0, **TINY)


def randomise_parameters(model):
    """New norms, gammas and tokens are constants, which would hide a misplaced tensor."""
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.data.normal_(0 if "bias" in name else 1, 0.2)
        elif parameter.shape[0] == 1:
            parameter.data.normal_(0, 0.5)
        else:
            parameter.data.normal_(0, parameter[0].numel() ** -0.5)
    return model.eval()


def write_encoder(directory, seed=0):
    """A tiny random ViT, as timm saves it."""
    torch.manual_seed(seed)
    directory.mkdir(exist_ok=True)
    model = randomise_parameters(build_tiny_timm_model())
    save_file(model.state_dict(), directory / "model.safetensors")
    preprocessing = {
        "input_size": [3, 32, 32],
        "crop_pct": 1.0,
        "mean": [0.7] * 3,
        "std": [0.2] * 3,
        "num_classes": 0,
    }
    config = {
        "architecture": "vit_tiny_patch16_224",
        "num_classes": 0,
        "model_args": TINY,
        "pretrained_cfg": preprocessing,
    }
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def make_patch_image(rng, label, tint=0):
    """Pink noise, with a dark band whose height depends on the class."""
    pixels = rng.normal((215 - tint, 150, 200 + tint), 14, (32, 32, 3))
    pixels[: 4 + 10 * label] -= (100, 90, 50)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def write_table(path, rows, header=("path", "hospital", "label")):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


# ---- Running commands ----------------------------------------------------------------------------


def split_arguments(parts):
    """Strings are split at spaces, and paths are kept whole."""
    arguments = []
    for part in parts:
        arguments += part.split() if isinstance(part, str) else [str(part)]
    return arguments


def run_script(*parts):
    """Run a script in this process, and return what it printed."""
    arguments = split_arguments(parts)
    stdout = io.StringIO()
    with mock.patch("sys.argv", arguments), contextlib.redirect_stdout(stdout):
        runpy.run_path(str(ROOT / arguments[0]), run_name="__main__")
    return stdout.getvalue()


def run_expecting_partial_failure(*parts):
    """Run a script that must finish, but with exit code 1 because files were excluded."""
    with pytest.raises(SystemExit) as exit_info:
        run_script(*parts)
    assert exit_info.value.code == 1


def run_expecting_error(*parts):
    """Run a script that must fail without a traceback, and return its message."""
    with pytest.raises(SystemExit) as exit_info:
        run_script(*parts)
    assert str(exit_info.value.code).startswith("error: ")
    return exit_info.value.code


def run_python(*arguments, env=None, cwd=ROOT, **options):
    """Run another Python process, which must succeed, and return what it printed."""
    command = [sys.executable, *map(str, arguments)]
    env = os.environ | (env or {})
    result = subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_with_torchrun(*parts):
    """Run a script in two processes."""
    launcher = (
        "-m torch.distributed.run --nproc-per-node 2 "
        "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 --"
    )
    return run_python(*split_arguments([launcher, *parts]))


# ---- Reading results -----------------------------------------------------------------------------


def compute_relative_error(actual, expected):
    """In the Euclidean norm."""
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def read_table(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def read_log(directory):
    return [json.loads(line) for line in (directory / "log.jsonl").read_text().splitlines()]


def read_probabilities(directory):
    """(n, C), from predictions.csv."""
    rows = read_table(directory / "predictions.csv")
    columns = [name for name in rows[0] if name.startswith("p_")]
    return torch.tensor([[float(row[name]) for name in columns] for row in rows])


def read_directory(directory):
    """The bytes of every file below it, by relative path."""
    paths = [path for path in directory.rglob("*") if path.is_file()]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def have_same_weights(first_run, second_run, filename="adapter.safetensors"):
    first = load_file(first_run / filename)
    second = load_file(second_run / filename)
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)
