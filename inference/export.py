"""Saves a run's encoder, classifier and adapter in the formats of timm, transformers and peft."""

import argparse
import json
import math
import re
from dataclasses import replace

import torch
from PIL import Image

import lora
import vit
from data import InputError
from encoders.trainable_blocks import TrainableBlocks
from storage.files import JsonObject, read_json
from storage.output_directory import OVERWRITE_HINT, OutputDirectory, lock_output_directory
from training.saved_run import open_saved_run

WEIGHTS = vit.SAFETENSORS_FILENAME  # written last, so it marks a complete export
MODEL_CONFIG = "config.json"
PROCESSOR_CONFIG = "preprocessor_config.json"
CLASSIFIER = "classifier.safetensors"
PEFT_CONFIG = "peft/adapter_config.json"
PEFT_WEIGHTS = "peft/adapter_model.safetensors"
EXPORT_FILES = (WEIGHTS, MODEL_CONFIG, PROCESSOR_CONFIG, CLASSIFIER, PEFT_CONFIG, PEFT_WEIGHTS)


def export_run(args: argparse.Namespace) -> None:
    """Run export.py. Raises InputError if the run has no LoRA, or if --out is in use."""
    directory = args.out or args.run / "merged"
    run = open_saved_run(args.run, argparse.Namespace(**vars(args), device="cpu", precision="fp32"))
    if run.config.settings.adapter != "lora":
        raise InputError(
            f"{args.run} has no LoRA to merge: its encoder is the base model. "
            "eval.py and embed.py apply it"
        )
    model = run.load_patch_model(run.load_encoder(files=None))
    assert isinstance(model.f, TrainableBlocks)
    encoder = model.f.encoder
    if directory.resolve() == encoder.file.parent.resolve():
        raise InputError(f"{directory} holds the base weights. Choose another --out")

    with lock_output_directory(directory, "export") as output:
        output.check_no_untracked_files(*EXPORT_FILES)
        if output.is_tracked(WEIGHTS) and not args.overwrite:
            raise InputError(f"{directory / WEIGHTS} exists. {OVERWRITE_HINT}")
        output.clear_results(source_run=args.run)
        classes = json.dumps(run.config.classes, ensure_ascii=False)
        output.write_tensors(CLASSIFIER, model.g.state_dict(), classes=classes)
        write_peft_adapter(output, encoder, run.config.settings.rank)
        lora.merge(encoder)
        if encoder.spec.pool != "conch":  # neither timm nor transformers has CONCH
            fix_input_size(encoder)
            write_model_configs(output, encoder)
        with output.write_file(WEIGHTS) as partial_path:
            vit.save(encoder, partial_path)
    print(
        f"Saved {directory / WEIGHTS}, its classifier and its peft adapter, "
        f"for images of {encoder.spec.size} px"
    )


def write_peft_adapter(output: OutputDirectory, encoder: vit.ViT, rank: int) -> None:
    """Where the checkpoint has q, k and v as separate layers, they share A, and split B."""
    modules = dict(encoder.named_modules())
    tensors = {}
    target_modules = []
    for key, (internal_name, qkv_index) in vit.map_checkpoint_names(encoder).items():
        layer = modules.get(internal_name.removesuffix(".weight"))
        if not isinstance(layer, lora.LoRA):
            continue
        B = layer.B if qkv_index is None else layer.B.chunk(3)[qkv_index]
        for name in list_peft_layer_names(key, encoder.spec):
            tensors[f"base_model.model.{name}.lora_A.weight"] = layer.A.detach().clone()
            tensors[f"base_model.model.{name}.lora_B.weight"] = B.detach().clone()
            target_modules.append(name)
    output.write_tensors(PEFT_WEIGHTS, tensors, format="pt")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": target_modules}
    output.write_json(PEFT_CONFIG, config)


def list_peft_layer_names(checkpoint_key: str, spec: vit.Spec) -> list[str]:
    """A layer's name in the checkpoint, and in later releases of transformers if that differs.

    peft skips the names that a model lacks.
    """
    name = re.sub(r"^(vit|dinov2|dinov2_with_registers)\.|\.weight$", "", checkpoint_key)
    renamed = re.sub(r"attention\.attention\.([qkv])\w+", r"attention.\1_proj", name)
    renamed = renamed.replace("attention.output.dense", "attention.o_proj")
    if not spec.layer_scale:  # ViTModel, and not DINOv2
        renamed = renamed.replace("encoder.layer.", "layers.")
    return sorted({name, renamed})


def fix_input_size(encoder: vit.ViT) -> None:
    """Resample the position embedding now, since each library would do it differently."""
    side = encoder.spec.size // encoder.spec.patch
    encoder.pos_embed.data = torch.cat(encoder.resample_position_embedding(side, side), 1)
    encoder.spec = replace(encoder.spec, positions=encoder.pos_embed.shape[1])


def write_model_configs(output: OutputDirectory, encoder: vit.ViT) -> None:
    """For transformers if the base checkpoint has its tensor names, and else for timm."""
    checkpoint_keys = vit.map_checkpoint_names(encoder)
    if not any("encoder.layer." in key for key in checkpoint_keys):
        has_classifier = "head.weight" in checkpoint_keys
        output.write_json(MODEL_CONFIG, build_timm_config(encoder.spec, has_classifier))
        return
    output.write_json(PROCESSOR_CONFIG, build_processor_config(encoder.spec))
    base_config_path = encoder.file.with_name(MODEL_CONFIG)
    if base_config_path.is_file():
        config = read_json(base_config_path) | {"image_size": encoder.spec.size}
        output.write_json(MODEL_CONFIG, config)


def build_timm_config(spec: vit.Spec, has_classifier: bool) -> JsonObject:
    """timm has no argument for the activation, so this names an architecture that has it."""
    is_gated = spec.act == "swiglu"
    mlp_width = 2 * spec.hidden if is_gated else spec.hidden
    prefix_position_count = spec.positions - math.isqrt(spec.positions) ** 2
    model_args = {
        "img_size": spec.size,
        "patch_size": spec.patch,
        "embed_dim": spec.width,
        "depth": spec.depth,
        "num_heads": spec.heads,
        "num_classes": 0,
        "qkv_bias": spec.qkv_bias,
        "reg_tokens": spec.registers,
        "mlp_ratio": (mlp_width + 0.5) / spec.width,  # timm truncates width * ratio
        "init_values": 1e-5 if spec.layer_scale else None,
        # True unless the class token and every register have a position embedding.
        "no_embed_class": prefix_position_count != 1 + spec.registers,
        "global_pool": {"cls": "token", "mean": "avg"}.get(spec.pool, ""),
    }
    preprocessing = {
        "input_size": [3, spec.size, spec.size],
        "mean": spec.mean,
        "std": spec.std,
        "crop_pct": 1.0 if spec.size == spec.resize else spec.size / (spec.resize + 0.01),
        "classifier": "head",
        "crop_mode": "squash" if spec.crop == "squash" else "center",
        "interpolation": spec.interpolation,
        "num_classes": int(has_classifier),  # so that timm drops the base model's classifier
    }
    architecture = "vit_giant_patch14_dinov2" if is_gated else "vit_base_patch16_224"
    return {"architecture": architecture, "model_args": model_args, "pretrained_cfg": preprocessing}


def build_processor_config(spec: vit.Spec) -> JsonObject:
    size = {"shortest_edge": spec.resize}
    if spec.crop == "squash":
        size = {"height": spec.resize, "width": spec.resize}
    return {
        "image_processor_type": "BitImageProcessor",
        "size": size,
        "do_center_crop": True,
        "crop_size": {"height": spec.size, "width": spec.size},
        "image_mean": spec.mean,
        "image_std": spec.std,
        "resample": Image.Resampling[spec.interpolation.upper()].value,
    }
