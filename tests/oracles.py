"""Expected values for the tests: timm + peft models, and the paper's equations written out."""

from typing import NamedTuple

import numpy as np
import timm
import torch
import torch.nn.functional as F
from helpers import TINY, compute_relative_error, randomise_parameters
from torch import nn

import lora
import vit
from bench.baselines import Conch, add_peft_lora, published_lmmd
from encoders.cached_encoder import CachedEncoder, create_cached_encoder
from runtime.config import Settings
from training.model import PatchClassifier, get_trainable_parameters

RANK = 4
CLASS_COUNT = 3


class ModelPair(NamedTuple):
    """The product's model and a timm + peft model, with equal weights and non-zero adapters."""

    encoder: CachedEncoder
    model: PatchClassifier  # reads the tokens of `encoder`
    reference: nn.Sequential  # f and g; reads normalised images
    settings: Settings

    def make_pixels(self, count):
        """Return random uint8 images (count, 3, size, size) on the encoder's device."""
        size = self.encoder.model.spec.size
        shape = (count, 3, size, size)
        return torch.randint(256, shape, dtype=torch.uint8, device=self.encoder.device)

    def list_parameter_pairs(self):
        """Return each trainable parameter of `model` with its counterpart in `reference`."""
        actual = get_trainable_parameters(self.model)
        expected = get_trainable_parameters(self.reference)
        return list(zip(actual, expected, strict=True))

    def compute_max_gradient_error(self):
        """Return the largest relative error of a trainable parameter's gradient."""
        pairs = self.list_parameter_pairs()
        return max(compute_relative_error(actual.grad, expected.grad) for actual, expected in pairs)

    def backpropagate_random_gradient(self, image_count):
        """Backpropagate one random gradient from the logits of both models. Return the images."""
        pixels = self.make_pixels(image_count)
        upstream = torch.randn(image_count, CLASS_COUNT)
        actual = self.model(self.encoder.compute_tokens(pixels))
        expected = self.reference(self.encoder.model.normalise(pixels))
        ((actual + expected).cpu() * upstream).sum().backward()
        return pixels


def build_encoder_and_reference(pool, weights_file):
    """Return a random ViT with the pooling `pool`, and the timm model that it was loaded from."""
    if pool == "conch":
        reference = randomise_parameters(Conch(size=48, depth=2))
        torch.save(reference.prepare_checkpoint(), weights_file)
        return vit.load("conch-v1.5", weights_file, img_size=48), reference

    architecture = dict(TINY)
    spec_fields = {"heads": 2, "act": "gelu", "pool": pool, "size": 32}
    if pool == "cls+mean":  # Virchow2's design: a gated MLP, and register tokens
        architecture.update(mlp_layer=timm.layers.SwiGLUPacked, act_layer=nn.SiLU, reg_tokens=2)
        spec_fields["act"] = "swiglu"
    reference = timm.create_model("vit_tiny_patch16_224", num_classes=0, **architecture)
    randomise_parameters(reference)
    if pool == "cls+mean":
        reference.forward_head = lambda x: torch.cat([x[:, 0], x[:, 3:].mean(1)], 1)
    torch.save(reference.state_dict(), weights_file)
    return vit.load(weights_file, mean=(0.5,) * 3, std=(0.5,) * 3, **spec_fields), reference


def build_model_and_reference(pool, directory, **options):
    """Return a ModelPair. Its weights are written to `directory`, and `options` are settings."""
    settings = Settings(rank=RANK, device="cpu", precision="fp32").apply_values(options)
    base_model, reference_f = build_encoder_and_reference(pool, directory / "weights.bin")
    encoder = create_cached_encoder(base_model, settings, settings.precision)

    model = PatchClassifier(encoder.second_half.copy_modules(), nn.Linear(encoder.d, CLASS_COUNT))
    lora.inject(model.f.blocks, RANK, vit.linear)
    if settings.compile:
        model.f.compile_blocks()
    reference_f = add_peft_lora(reference_f, base_model.spec.depth, RANK)
    reference = nn.Sequential(reference_f, nn.Linear(encoder.d, CLASS_COUNT))

    pair = ModelPair(encoder, model.to(encoder.device), reference.to(encoder.device), settings)
    for actual, expected in pair.list_parameter_pairs():
        expected.data.normal_(0, 0.5 * expected.shape[-1] ** -0.5)
        actual.data.copy_(expected.data)
    return pair


def compute_reference_da_loss(reference, x, y):
    """Eq. 1 with lambda 1.5. x holds the source's images, whose labels are y, then the target's."""
    f, g = reference
    z_s, z_t = f(x).chunk(2)
    return F.cross_entropy(g(z_s), y) + 1.5 * published_lmmd(z_s, y, z_t, g(z_t).softmax(1))


def compute_cross_entropy(g, z, y):
    """The mean cross-entropy of the classifier g on embeddings z, computed row by row."""
    return -sum(g(row).softmax(0)[label].log() for row, label in zip(z, y)) / len(z)


def compute_cosine_schedule(initial_rates, step_count):
    """The learning rate of each step and parameter group, (step_count, len(initial_rates))."""
    steps = np.arange(step_count)[:, None]
    return np.array(initial_rates) * (1 + np.cos(np.pi * steps / step_count)) / 2


def compute_deepda_ramp(call_count):
    """The factor on DeepDA's LMMD loss after `call_count` calls, with its default settings."""
    return 2 / (1 + np.exp(-min(call_count, 1000) / 1000)) - 1


def normalise_logits(logits):
    """Remove each row's offset, which softmax ignores, and the temperature of all rows."""
    logits = torch.as_tensor(logits).double()
    logits = logits - logits.mean(1, keepdim=True)
    return logits / logits.norm()
