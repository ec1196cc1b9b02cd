"""From an image to probabilities in timm, transformers and peft, against a run's predictions."""

import re
import shutil
import sys
import types

import peft
import pytest
import timm
import torch
import transformers
from export_helpers import compute_prediction_error, open_target_images, train_and_export
from helpers import (
    ROOT,
    TINY,
    compute_relative_error,
    randomise_parameters,
    read_probabilities,
    read_table,
    run_script,
)
from safetensors.torch import load_file
from vit_helpers import SWIGLU_ARGUMENTS, write_tiny_hugging_face_model

import vit

ARCHITECTURE = "vit_tiny_patch16_224"
TIMM_VARIANTS = {
    "default": {},
    "swiglu": SWIGLU_ARGUMENTS | {"reg_tokens": 2, "no_embed_class": True, "mlp_ratio": 5.3375},
    "classifier": {"reg_tokens": 2, "num_classes": 5},
}
PREPROCESSING_SPEC = {"resize": 36, "mean": [0.6] * 3, "std": [0.3] * 3}


@pytest.mark.slow
@pytest.mark.parametrize("image_size", [32, 16])
@pytest.mark.parametrize("variant", TIMM_VARIANTS)
def test_export_of_timm_model_reproduces_predictions_in_timm_and_peft(
    variant, image_size, patches, tmp_path
):
    arguments = {"num_classes": 0} | TINY | TIMM_VARIANTS[variant]
    base_model = randomise_parameters(timm.create_model(ARCHITECTURE, **arguments))
    weights = tmp_path / "weights.bin"  # without a config, like UNI's
    torch.save(base_model.state_dict(), weights)
    activation = "swiglu" if variant == "swiglu" else "gelu"
    spec = PREPROCESSING_SPEC | {"heads": 2, "act": activation, "size": 32}
    run_directory = tmp_path / "run"
    export_directory = train_and_export(patches, run_directory, weights, image_size, spec)

    timm_model = timm.create_model(f"local-dir:{export_directory}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(timm_model))
    x = torch.stack([transform(image) for image in open_target_images(run_directory)])

    base_model.set_input_size(image_size)
    base_model.reset_classifier(0)
    assert compute_prediction_error(base_model(x), run_directory) > 0.01

    resized_arguments = arguments | {"img_size": image_size}
    state_dict_model = timm.create_model(ARCHITECTURE, **resized_arguments).eval()
    state_dict_model.load_state_dict(load_file(export_directory / "model.safetensors"))
    state_dict_model.reset_classifier(0)
    models = {
        "timm": timm_model,
        "load_state_dict": state_dict_model,
        "vit.load": vit.load(export_directory),
        "peft": peft.PeftModel.from_pretrained(base_model, export_directory / "peft"),
    }
    for name, model in models.items():
        assert compute_prediction_error(model(x), run_directory) < 1e-4, name


@pytest.mark.parametrize("image_size", [32, 16])
@pytest.mark.parametrize("model_class", [transformers.ViTModel, transformers.Dinov2Model])
def test_export_of_hugging_face_model_reproduces_predictions_in_transformers_and_peft(
    model_class, image_size, patches, tmp_path
):
    base_directory = tmp_path / "base"
    write_tiny_hugging_face_model(model_class, base_directory)
    run_directory = tmp_path / "run"
    export_directory = train_and_export(
        patches, run_directory, base_directory, image_size, PREPROCESSING_SPEC
    )

    processor = transformers.AutoImageProcessor.from_pretrained(export_directory, backend="pil")
    inputs = dict(processor(open_target_images(run_directory), return_tensors="pt"))
    merged_model = transformers.AutoModel.from_pretrained(export_directory)
    z = merged_model(**inputs).last_hidden_state[:, 0]
    assert compute_prediction_error(z, run_directory) < 1e-4

    if model_class is transformers.ViTModel:
        inputs["interpolate_pos_encoding"] = True
    base_model = transformers.AutoModel.from_pretrained(base_directory)
    z = base_model(**inputs).last_hidden_state[:, 0]
    assert compute_prediction_error(z, run_directory) > 0.01

    peft_model = peft.PeftModel.from_pretrained(base_model, export_directory / "peft")
    z = peft_model(**inputs).last_hidden_state[:, 0]
    assert compute_prediction_error(z, run_directory) < 1e-4


def test_export_documentation_example_reproduces_predictions(
    trained_run_directory, tmp_path, monkeypatch
):
    page = (ROOT / "docs/export.md").read_text(encoding="utf-8")
    code = re.search(r"## From an image to a class.*?```python\n(.*?)```", page, re.DOTALL)[1]
    assert len(code.strip().splitlines()) < 12

    run_script("export.py", trained_run_directory, "--out", tmp_path / "DIR")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "pfm_lmmd", types.SimpleNamespace(vit=vit))
    rows = read_table(trained_run_directory / "predictions.csv")
    probabilities = read_probabilities(trained_run_directory)
    for row, expected in zip(rows[::8], probabilities[::8]):
        shutil.copy(row["path"], "patch.png")
        variables = {}
        exec(code, variables)
        assert variables["label"] == row["prediction"]
        assert compute_relative_error(variables["p"], expected) < 1e-4
