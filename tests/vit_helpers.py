"""Reference encoders from timm and transformers, and other inputs for the tests of vit.py."""

import types
from functools import partial

import numpy as np
import timm
import torch
import transformers
from helpers import randomise_parameters
from huggingface_hub import errors
from PIL import Image
from safetensors.torch import save_file

import vit
from bench.baselines import Conch

SWIGLU_ARGUMENTS = {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": torch.nn.SiLU}
UNI2_ARGUMENTS = SWIGLU_ARGUMENTS | {
    "init_values": 1e-5,
    "embed_dim": 1536,
    "num_heads": 24,
    "mlp_ratio": 2.66667 * 2,
    "no_embed_class": True,
    "reg_tokens": 8,
}
VIRCHOW_ARGUMENTS = SWIGLU_ARGUMENTS | {"init_values": 1e-5, "mlp_ratio": 5.3375}
GIGAPATH_ARGUMENTS = {"img_size": 224, "patch_size": 16, "mlp_ratio": 5.33334}
TIMM_MODELS = {
    "uni": ("vit_large_patch16_224", {"init_values": 1e-5}),
    "uni2-h": ("vit_giant_patch14_224", UNI2_ARGUMENTS),
    "virchow": ("vit_huge_patch14_224", VIRCHOW_ARGUMENTS),
    "virchow2": ("vit_huge_patch14_224", VIRCHOW_ARGUMENTS | {"reg_tokens": 4}),
    "h-optimus-0": ("vit_giant_patch14_reg4_dinov2", {"img_size": 224}),
    "h-optimus-1": ("vit_giant_patch14_reg4_dinov2", {"img_size": 224}),
    "gigapath": ("vit_giant_patch14_dinov2", GIGAPATH_ARGUMENTS),
    "dino-s": ("vit_small_patch16_224", {}),
}

LARGE_CONFIG = {"hidden_size": 1024, "num_attention_heads": 16}
HIBOU_CONFIG = {
    "patch_size": 14,
    "image_size": 224,
    "use_swiglu_ffn": True,
    "num_register_tokens": 4,
}
MIDNIGHT_CONFIG = {
    "hidden_size": 1536,
    "num_attention_heads": 24,
    "patch_size": 14,
    "image_size": 518,
    "use_swiglu_ffn": True,
}
HUGGING_FACE_MODELS = {
    "phikon": (transformers.ViTModel, {}),
    "phikon-v2": (transformers.Dinov2Model, LARGE_CONFIG | {"patch_size": 16, "image_size": 224}),
    "midnight": (transformers.Dinov2Model, MIDNIGHT_CONFIG),
    "hibou-b": (transformers.Dinov2WithRegistersModel, HIBOU_CONFIG),
    "hibou-l": (transformers.Dinov2WithRegistersModel, HIBOU_CONFIG | LARGE_CONFIG),
}

# The presets that concatenate the class token and the mean patch token, and the index of the first
# patch token in each.
FIRST_PATCH_INDICES = {"virchow": 1, "virchow2": 5, "midnight": 1}


def write_reference_checkpoint(preset, directory):
    """Save a random two-block `preset` in the hub's format, and return its embedding function."""
    file = directory / vit.PRESETS[preset].filename
    if preset == "conch-v1.5":
        model = randomise_parameters(Conch(depth=2))
        torch.save(model.prepare_checkpoint(), file)
        return model
    if preset in TIMM_MODELS:
        compute_tokens = _write_timm_checkpoint(preset, file)
    else:
        compute_tokens = _write_hugging_face_checkpoint(preset, directory)
    return partial(_compute_embedding, preset, compute_tokens)


def _write_timm_checkpoint(preset, file):
    architecture, arguments = TIMM_MODELS[preset]
    with torch.device("meta"):  # skips the library's slow initialisation
        model = timm.create_model(architecture, num_classes=0, depth=2, **arguments)
    randomise_parameters(model.to_empty(device="cpu"))
    if file.suffix == ".bin":
        torch.save(model.state_dict(), file)
    else:
        save_file(model.state_dict(), file)
    return model.forward_features


def _write_hugging_face_checkpoint(preset, directory):
    model_class, config = HUGGING_FACE_MODELS[preset]
    with torch.device("meta"):  # skips the library's slow initialisation
        model = model_class(model_class.config_class(num_hidden_layers=2, **config))
    randomise_parameters(model.to_empty(device="cpu"))
    model.save_pretrained(directory)
    return lambda x: model(x).last_hidden_state


def _compute_embedding(preset, compute_tokens, x):
    tokens = compute_tokens(x)
    if preset not in FIRST_PATCH_INDICES:
        return tokens[:, 0]
    patch_tokens = tokens[:, FIRST_PATCH_INDICES[preset] :]
    return torch.cat([tokens[:, 0], patch_tokens.mean(1)], 1)


def write_tiny_hugging_face_model(model_class, directory):
    """Save a random two-block model for 32-pixel images in `directory`, and return it."""
    config = model_class.config_class(
        hidden_size=48, num_attention_heads=2, num_hidden_layers=2, image_size=32, patch_size=8
    )
    model = randomise_parameters(model_class(config))
    model.save_pretrained(directory)
    return model


def embed_with_timm(hub_id, image):
    """Embed a PIL image with timm's own preprocessing and model."""
    model = timm.create_model(f"hf_hub:{hub_id}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return model(transform(image)[None])


def embed_with_transformers(hub_id, image):
    """Embed a PIL image with transformers' own preprocessing and model."""
    processor = transformers.AutoImageProcessor.from_pretrained(hub_id, backend="pil")
    model = transformers.AutoModel.from_pretrained(hub_id)
    return model(**processor(image, return_tensors="pt")).last_hidden_state[:, 0]


def make_noise_image(width, height):
    """Return an RGB image of smooth noise."""
    shape = (height // 6, width // 6, 3)
    noise = np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)
    return Image.fromarray(noise).resize((width, height))


def make_access_denied_error():
    """Return the hub client's error for an HTTP 403 response and a file that is not cached."""
    cause = OSError()
    cause.response = types.SimpleNamespace(status_code=403)
    error = errors.LocalEntryNotFoundError("not in the cache")
    error.__cause__ = cause
    return error


def make_hub_error(error_class):
    """Create an error without its constructor, whose arguments vary between hub versions."""
    return error_class.__new__(error_class)


class FileCreatingPickle:
    """An object that creates the file `path` when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")
