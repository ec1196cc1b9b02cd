"""Format 1, written out literally. If a test here fails, change the product and not the test."""

import json

import numpy as np
import torch
from helpers import (
    build_tiny_timm_model,
    compute_relative_error,
    read_probabilities,
    read_table,
    run_script,
    write_table,
)
from PIL import Image
from safetensors.torch import load_file, save_file

import vit

SPEC = {
    "width": 48,
    "depth": 4,
    "heads": 2,
    "patch": 8,
    "hidden": 192,
    "act": "gelu",
    "registers": 0,
    "positions": 17,
    "pool": "cls",
    "layer_scale": True,
    "qkv_bias": True,
    "eps": 1e-6,
    "resample": "antialias",
    "size": 32,
    "resize": 32,
    "crop": "round",
    "interpolation": "bicubic",
    "mean": [0.7, 0.7, 0.7],
    "std": [0.2, 0.2, 0.2],
    "microns": 128,
}
COMMON_CONFIG = {
    "format": 1,
    "sources": ["A"],
    "targets": ["B"],
    "classes": ["no", "yes"],
    "simulated": False,
}
ABMIL_SHAPES = {
    "f.mean": (5,),
    "f.scale": (),
    "f.embed.0.weight": (512, 5),
    "f.embed.0.bias": (512,),
    "f.w.weight": (1, 256),
    "f.V.weight": (256, 512),
    "f.V.bias": (256,),
    "f.U.weight": (256, 512),
    "f.U.bias": (256,),
    "g.weight": (2, 512),
    "g.bias": (2,),
}


def make_random_tensor(shape):
    """Normal, with variance 1 over its last dimension's size."""
    fan_in = shape[-1] if shape else 1
    return torch.randn(shape) / fan_in**0.5


def apply_linear(state, layer_name, x):
    return x @ state[f"{layer_name}.weight"].T + state[f"{layer_name}.bias"]


def evaluate_literal_run(directory, config, location):
    """Complete the run whose weights are in `directory`, and return eval.py's probabilities."""
    (directory / "config.json").write_text(json.dumps(COMMON_CONFIG | config))
    (directory / "metrics.json").write_text("{}")
    flags = "--device cpu --unlabelled --target B --data", location
    run_script("eval.py", directory, *flags, "--out", directory / "eval")
    columns = list(read_table(directory / "eval/predictions.csv")[0])
    assert columns[-1] == "p_yes"  # format 1 has no probe, so there is no frozen_prediction
    return read_probabilities(directory / "eval")


@torch.no_grad()
def test_eval_with_format_1_patch_run_matches_timm(encoder, patches, tmp_path):
    state = {"g.weight": make_random_tensor((2, 48)), "g.bias": make_random_tensor((2,))}
    merged_weights = load_file(encoder / "model.safetensors")
    for block in (2, 3):
        for name, row_count in {"qkv": 144, "proj": 48}.items():
            layer = f"blocks.{block}.attn.{name}"
            A = make_random_tensor((4, 48))
            B = make_random_tensor((row_count, 4))
            state[f"f.encoder.{layer}.A"] = A
            state[f"f.encoder.{layer}.B"] = B
            merged_weights[f"{layer}.weight"] = merged_weights[f"{layer}.weight"] + B @ A
    save_file(state, tmp_path / "adapter.safetensors")
    config = {
        "kind": "da",
        "settings": {"model": str(encoder), "weights": None, "adapter": "lora", "rank": 4},
        "encoder": {"sha256": vit.hash_weights(vit.load(encoder)), "spec": SPEC},
    }
    actual = evaluate_literal_run(tmp_path, config, patches)

    oracle = build_tiny_timm_model().eval()
    oracle.load_state_dict(merged_weights)
    rows = read_table(tmp_path / "eval/predictions.csv")
    pixels = np.stack([Image.open(row["path"]) for row in rows])
    z = oracle((torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255 - 0.7) / 0.2)
    assert compute_relative_error(actual, apply_linear(state, "g", z).softmax(1)) < 1e-5


def test_eval_with_format_1_slide_run_matches_abmil_equations(tmp_path):
    state = {name: make_random_tensor(shape) for name, shape in ABMIL_SHAPES.items()}
    save_file(state, tmp_path / "abmil.safetensors")
    bag = torch.randn(3, 5)
    save_file({"features": bag, "coords": torch.zeros(3, 2).int()}, tmp_path / "bag.safetensors")
    table = write_table(tmp_path / "bags.csv", [["bag.safetensors", "B", ""]])
    config = {"kind": "slide", "encoder": None, "patients": []}
    actual = evaluate_literal_run(tmp_path, config, table)

    h = apply_linear(state, "f.embed.0", (bag - state["f.mean"]) / state["f.scale"]).relu()
    gated = apply_linear(state, "f.V", h).tanh() * apply_linear(state, "f.U", h).sigmoid()
    attention = (gated @ state["f.w.weight"].T).softmax(0)
    expected = apply_linear(state, "g", attention.T @ h).softmax(1)
    assert compute_relative_error(actual, expected) < 1e-5


def test_hash_weights_with_known_layer_returns_stored_digest():
    layer = torch.nn.Linear(2, 1)
    layer.load_state_dict({"weight": torch.tensor([[1.0, 2.0]]), "bias": torch.tensor([3.0])})
    expected = "929c27949683e31de876d3252e308f89b3a85ca51d44c08e2d80264745551ccc"
    assert vit.hash_weights(layer) == expected
