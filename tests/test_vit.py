"""vit.py against timm, transformers and torchvision, and its errors."""

import json
import shutil
import socket
from unittest import mock

import huggingface_hub
import pytest
import timm
import torch
import transformers
from helpers import build_tiny_timm_model, compute_relative_error
from huggingface_hub import errors
from PIL import Image
from safetensors.torch import load_file, save_file
from torchvision import transforms
from vit_helpers import (
    FileCreatingPickle,
    embed_with_timm,
    embed_with_transformers,
    make_access_denied_error,
    make_hub_error,
    make_noise_image,
    write_reference_checkpoint,
    write_tiny_hugging_face_model,
)

import lora
import vit

# The published counts for Hugging Face's DINOv2 include the unused mask token, subtracted here.
PUBLISHED_PARAMETER_COUNTS = {
    "uni": 303_350_784,
    "conch-v1.5": 306_109_184,
    "uni2-h": 681_394_176,
    "virchow": 631_229_184,
    "virchow2": 631_239_424,
    "h-optimus-0": 1_134_774_272,
    "h-optimus-1": 1_134_774_272,
    "gigapath": 1_134_953_984,
    "phikon": 85_798_656,
    "phikon-v2": 303_351_808 - 1024,
    "midnight": 1_136_480_768 - 1536,
    "hibou-b": 85_741_056 - 768,
    "hibou-l": 303_659_264 - 1024,
    "dino-s": 21_665_664,
}
DINO_HUB_ID = "timm/vit_small_patch16_224.dino"

pytestmark = pytest.mark.filterwarnings("ignore:.* has 2 blocks")
parametrize_hugging_face_classes = pytest.mark.parametrize(
    "model_class",
    [transformers.ViTModel, transformers.Dinov2Model, transformers.Dinov2WithRegistersModel],
)

# ---- Presets -------------------------------------------------------------------------------------


@pytest.mark.slow
@pytest.mark.parametrize("preset", vit.PRESETS)
@torch.no_grad()
def test_preset_with_random_weights_matches_reference_library(preset, tmp_path):
    embed_with_reference = write_reference_checkpoint(preset, tmp_path)
    model = vit.load(preset, weights=tmp_path)
    size = 448 if preset == "conch-v1.5" else 224
    assert model.spec.size == size
    x = torch.randn(1, 3, size, size)
    expected = embed_with_reference(x)
    assert expected.shape == (1, model.d)
    assert compute_relative_error(model(x), expected) < 2e-5
    shutil.rmtree(tmp_path)  # each checkpoint takes up to 230 MB


@pytest.mark.parametrize("preset", vit.PRESETS)
def test_preset_at_full_depth_has_published_parameter_count(preset):
    with torch.device("meta"):
        model = vit.ViT(vit.PRESETS[preset].spec)
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    assert parameter_count == PUBLISHED_PARAMETER_COUNTS[preset]


@pytest.mark.parametrize(
    "preset, resize, size, interpolation",
    [
        ("uni", 224, 224, Image.Resampling.BILINEAR),
        ("conch-v1.5", 448, 448, Image.Resampling.BILINEAR),
        ("gigapath", 256, 224, Image.Resampling.BICUBIC),
    ],
)
def test_preprocessing_with_preset_matches_torchvision(preset, resize, size, interpolation):
    transform = transforms.Compose(
        [
            transforms.Resize(resize, interpolation),
            transforms.CenterCrop(size),
            transforms.ToTensor(),
            transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
        ]
    )
    with torch.device("meta"):
        model = vit.ViT(vit.PRESETS[preset].spec)
    for width, height in ((256, 256), (301, 190), (97, 130)):
        image = make_noise_image(width, height)
        actual = model.normalise(model.pixels(image)[None])[0]
        assert compute_relative_error(actual, transform(image)) < 1e-6


# ---- Loading and saving --------------------------------------------------------------------------


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, hub_id, embed_with_reference",
    [
        ("dino-s", DINO_HUB_ID, embed_with_timm),
        (DINO_HUB_ID, DINO_HUB_ID, embed_with_timm),
        ("facebook/dinov2-small", "facebook/dinov2-small", embed_with_transformers),
        ("google/vit-base-patch16-224", "google/vit-base-patch16-224", embed_with_transformers),
    ],
    ids=["preset", "timm", "dinov2", "vit"],
)
@torch.no_grad()
def test_load_with_real_checkpoint_matches_reference_library(
    name, hub_id, embed_with_reference, require_hub
):
    model = vit.load(name)
    for width, height in ((224, 224), (333, 250)):
        image = make_noise_image(width, height)
        actual = model(model.normalise(model.pixels(image)[None]))
        assert compute_relative_error(actual, embed_with_reference(hub_id, image)) < 1e-4


@parametrize_hugging_face_classes
@torch.no_grad()
def test_load_with_hugging_face_directory_and_img_size_matches_transformers(model_class, tmp_path):
    reference = write_tiny_hugging_face_model(model_class, tmp_path)
    x = torch.randn(2, 3, 24, 24)
    options = {"interpolate_pos_encoding": True} if model_class is transformers.ViTModel else {}
    expected = reference(x, **options).last_hidden_state[:, 0]
    assert compute_relative_error(vit.load(tmp_path, img_size=24)(x), expected) < 1e-5


@parametrize_hugging_face_classes
@torch.no_grad()
def test_save_with_merged_lora_reloads_in_transformers_and_vit(model_class, tmp_path):
    write_tiny_hugging_face_model(model_class, tmp_path)
    x = torch.randn(2, 3, 24, 24)
    model = vit.load(tmp_path, img_size=24)
    lora.inject(model.blocks[1:], 4)
    for layer in model.modules():
        if isinstance(layer, lora.LoRA):
            layer.B.normal_(0, 0.3)
    expected = model(x)

    lora.merge(model)
    output_directory = tmp_path / "merged"
    output_directory.mkdir()
    shutil.copy(tmp_path / "config.json", output_directory)
    vit.save(model, output_directory / "model.safetensors")

    saved_names = load_file(output_directory / "model.safetensors").keys()
    assert saved_names == load_file(tmp_path / "model.safetensors").keys()
    options = {"interpolate_pos_encoding": True} if model_class is transformers.ViTModel else {}
    reloaded = model_class.from_pretrained(output_directory)
    assert compute_relative_error(reloaded(x, **options).last_hidden_state[:, 0], expected) < 1e-5
    assert compute_relative_error(vit.load(output_directory)(x), expected) < 1e-5
    assert compute_relative_error(vit.load(tmp_path)(x), expected) > 1e-5  # still the base model


@pytest.mark.parametrize("size", [32, 16, 48])
@torch.no_grad()
def test_load_with_timm_directory_and_no_network_matches_timm(encoder, size, monkeypatch):
    monkeypatch.setattr(socket, "socket", None)
    reference = build_tiny_timm_model().eval()
    reference.load_state_dict(load_file(encoder / "model.safetensors"))
    reference.set_input_size(size)
    x = torch.randn(2, 3, size, size)
    assert compute_relative_error(vit.load(encoder)(x), reference(x)) < 1e-5


def test_hash_weights_across_file_formats_depends_only_on_tensors(encoder, tmp_path):
    torch.save(load_file(encoder / "model.safetensors"), tmp_path / "pytorch_model.bin")
    shutil.copy(encoder / "config.json", tmp_path)
    model = vit.load(tmp_path)
    expected_hash = vit.hash_weights(vit.load(encoder))
    assert vit.hash_weights(model) == expected_hash
    model.norm.bias.data = model.norm.bias + 1
    assert vit.hash_weights(model) != expected_hash


# ---- Invalid checkpoints -------------------------------------------------------------------------


@pytest.mark.parametrize(
    "key, tensor, message",
    [
        ("blocks.2.norm1.bias", None, "missing blocks.2.norm1.bias"),
        ("blocks.0.attn.q_norm.weight", torch.ones(3), "unknown blocks.0.attn.q_norm"),
        ("norm.bias", torch.ones(3), r"norm.bias has shape \(3,\)"),
    ],
)
def test_load_with_mismatched_tensor_names_it(encoder, tmp_path, key, tensor, message):
    state = load_file(encoder / "model.safetensors")
    if tensor is None:
        del state[key]
    else:
        state[key] = tensor
    save_file(state, tmp_path / "model.safetensors")
    shutil.copy(encoder / "config.json", tmp_path)
    with pytest.raises(ValueError, match=message):
        vit.load(tmp_path)


def test_load_without_config_names_missing_fields(encoder, tmp_path):
    file = shutil.copy(encoder / "model.safetensors", tmp_path)
    with pytest.raises(ValueError, match="does not specify heads"):
        vit.load(file)


def test_normalise_without_mean_and_std_raises(encoder, tmp_path):
    file = shutil.copy(encoder / "model.safetensors", tmp_path)
    model = vit.load(file, heads=2, act="gelu")
    with pytest.raises(ValueError, match="does not specify the image mean and std"):
        model.normalise(torch.zeros(1, 3, 32, 32))


def test_load_with_unknown_timm_family_requires_activation(encoder, tmp_path):
    file = shutil.copy(encoder / "model.safetensors", tmp_path)
    config = {"architecture": "vit_base_patch16_clip_quickgelu_224"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="does not specify heads, act, eps"):
        vit.load(file)


def test_load_with_pickled_code_raises_without_executing_it(tmp_path):
    marker_file = tmp_path / "executed"
    torch.save({"pos_embed": FileCreatingPickle(marker_file)}, tmp_path / "weights.bin")
    with pytest.raises(ValueError, match="objects other than tensors"):
        vit.load("uni", weights=tmp_path / "weights.bin")
    assert not marker_file.exists()


def test_load_with_unknown_name_lists_presets():
    with pytest.raises(ValueError, match="Presets: uni, conch-v1.5"):
        vit.load("unii")


# ---- Downloads -----------------------------------------------------------------------------------


@pytest.mark.parametrize(
    "error, message",
    [
        (OSError(28, "No space left on device"), "No space"),
        (make_access_denied_error(), "valid token"),
        (RuntimeError("reset"), "was interrupted"),
        (
            make_hub_error(errors.GatedRepoError),
            "is gated: request access at https://huggingface.co/MahmoodLab/UNI.*dino-s",
        ),
        (make_hub_error(errors.RepositoryNotFoundError), "spelling"),
        (make_hub_error(errors.LocalEntryNotFoundError), "network"),
    ],
)
def test_load_with_download_error_reports_cause(error, message, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", mock.Mock(side_effect=error))
    with pytest.raises(vit.CheckpointError, match=message):
        vit.load("uni")


def test_download_checkpoint_without_safetensors_file_uses_bin_file(monkeypatch):
    download = mock.Mock(side_effect=[errors.EntryNotFoundError(""), "weights.bin"])
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    file = vit._download_checkpoint("h-optimus-1", vit.PRESETS["h-optimus-1"])
    assert file.name == "weights.bin"
    requested_filenames = [call.args[1] for call in download.call_args_list]
    assert requested_filenames == ["model.safetensors", "pytorch_model.bin"]
