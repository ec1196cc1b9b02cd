"""The fast path against timm + peft + the published loss, and its use of memory."""

import copy
import gc
import math
import weakref
from functools import partialmethod

import pytest
import torch
from helpers import compute_relative_error
from lmmd_helpers import DEVICES
from oracles import build_model_and_reference, compute_reference_da_loss
from simulation import make_samples
from torch import nn

import lora
import vit
from encoders import trainable_blocks
from encoders.embedding_source import load_embedding_source
from runtime.config import Settings
from train_da import adapt_encoder, da_loss
from training.batches import create_batches, create_sampler
from training.domains import Domain
from training.model import build_model

pytestmark = pytest.mark.filterwarnings("ignore:.* has 2 blocks")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("pool", ["cls", "cls+mean", "conch"])
@pytest.mark.parametrize("activation_gb", [1, 0], ids=["stored", "recomputed"])
def test_loss_and_gradients_in_fp32_equal_timm_and_peft(
    device, pool, activation_gb, tmp_path, monkeypatch
):
    monkeypatch.setattr(trainable_blocks, "CPU_CHUNK_TOKENS", 90)  # chunks of unequal sizes
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    pair = build_model_and_reference(pool, tmp_path, device=device, activation_gb=activation_gb)
    encoder, model, reference, _ = pair
    pixels = pair.make_pixels(12)
    y = torch.arange(6, device=device) % 3

    z_s, z_t = model.f(encoder.compute_tokens(pixels)).chunk(2)
    loss, _, L_lmmd = da_loss(model.g, [z_s], [y], z_t, model.g(z_t).softmax(1), 1.5)
    expected_loss = compute_reference_da_loss(reference, encoder.model.normalise(pixels), y)
    (loss + expected_loss).backward()

    assert L_lmmd > 0
    assert compute_relative_error(loss, expected_loss) < 1e-5
    assert pair.compute_max_gradient_error() < 2e-4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_stored_activations_of_large_batch_use_most_of_budget_and_no_more(
    device, precision, tmp_path, monkeypatch
):
    monkeypatch.setattr(trainable_blocks, "CPU_CHUNK_TOKENS", 340)
    options = {"device": device, "precision": precision, "activation_gb": 0.02}
    pair = build_model_and_reference("cls+mean", tmp_path, **options)
    tokens = pair.encoder.compute_tokens(pair.make_pixels(600))
    bytes_by_address = {}

    def record_storage(tensor):
        storage = tensor.untyped_storage()
        bytes_by_address[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        z = pair.model.f(tokens)
    bytes_by_address.pop(tokens.data_ptr(), None)  # the input is not an activation
    assert z.requires_grad
    assert 0.01 < sum(bytes_by_address.values()) / 1e9 < 0.022


@pytest.mark.slow
def test_compiled_blocks_when_recomputed_give_gradient_of_timm_and_peft(tmp_path, monkeypatch):
    fast_compile = partialmethod(nn.Module.compile, backend="aot_eager")  # generates no code
    monkeypatch.setattr(nn.Module, "compile", fast_compile)
    pair = build_model_and_reference("cls", tmp_path, activation_gb=0, compile=True)
    encoder, model, _, _ = pair
    model.f.plan = model.f.plan._replace(chunk_size=5)  # chunks of 2, 5 and 5 images
    pixels = pair.backpropagate_random_gradient(image_count=12)
    assert pair.compute_max_gradient_error() < 2e-4

    # Prediction compiles no further graph.
    graph_count = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert graph_count > 0
    with torch.no_grad():
        for count in (1, 3, 4):
            assert model(encoder.compute_tokens(pixels[:count])).shape == (count, 3)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graph_count


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision, tolerance", [("bf16", 0.15), ("fp16", 0.02)])
def test_gradients_in_half_precision_are_close_to_fp32(device, precision, tolerance, tmp_path):
    pair = build_model_and_reference("cls", tmp_path, device=device, precision=precision)
    pair.backpropagate_random_gradient(image_count=8)
    assert pair.compute_max_gradient_error() < tolerance


@pytest.mark.parametrize("pool", ["cls", "conch"])
@torch.no_grad()
def test_embeddings_in_bf16_are_close_to_fp32(pool, tmp_path):
    pair = build_model_and_reference(pool, tmp_path, precision="bf16")
    reference_f, _ = pair.reference
    pixels = pair.make_pixels(8)
    actual = pair.model.f(pair.encoder.compute_tokens(pixels))
    expected = reference_f(pair.encoder.model.normalise(pixels))
    assert compute_relative_error(actual, expected) < 0.02


@torch.no_grad()
def test_lora_inject_and_merge_preserve_output_and_base_model(encoder):
    base_model = vit.load(encoder)
    x = torch.randn(2, 3, 32, 32)
    frozen = base_model(x)
    shared_parameters = {id(parameter): parameter for parameter in base_model.parameters()}
    model = copy.deepcopy(base_model, shared_parameters)

    lora.inject(model.blocks[2:], 4)
    assert compute_relative_error(model(x), frozen) < 1e-6
    model.blocks[2].attn.qkv.B.normal_()
    adapted = model(x)
    assert compute_relative_error(adapted, frozen) > 1e-5

    lora.merge(model)
    assert model.state_dict().keys() == base_model.state_dict().keys()
    assert compute_relative_error(model(x), adapted) < 1e-5
    assert torch.equal(base_model(x), frozen)


def test_token_cache_over_budget_stores_first_patches_and_recomputes_others(encoder, patches):
    samples = make_samples(patches.glob("A/normal/*"))
    options = {"model": str(encoder), "device": "cpu", "precision": "bf16"}
    large = load_embedding_source(None, Settings(cache_gb=1, **options))
    small = load_embedding_source(None, Settings(cache_gb=5e-6, **options))
    batches = [samples[:5], samples[3:], samples[:2] * 2] * 2
    token_pairs = zip(large.iterate_tokens(batches), small.iterate_tokens(batches), strict=True)
    for large_tokens, small_tokens in token_pairs:
        assert compute_relative_error(large_tokens, small_tokens) < 1e-2
    assert len(large.token_cache.on_device) == 12
    # In bf16, a patch takes 17 x 48 x 2 bytes.
    assert list(small.token_cache.on_device) == [sample.file for sample in samples[:3]]


def test_encoder_after_training_is_freed_without_garbage_collector(encoder, patches):
    settings = Settings(str(encoder), device="cpu", recipe="paper", epochs=2)
    samples = make_samples(patches.glob("A/*/[01].png"))

    def train_model(cached_encoder):
        source = Domain(samples, cached_encoder.embed_rows(samples), torch.arange(6) % 3)
        model = build_model(cached_encoder, [source], 3, settings)
        batches = create_batches(model, [source, source._replace(y=None)], cached_encoder, settings)
        adapt_encoder(model.f, model.g, batches, settings)

    # The first optimiser imports modules that keep references to the current stack frames.
    torch.optim.AdamW(nn.Linear(1, 1).parameters())
    gc.disable()
    try:
        cached_encoder = load_embedding_source(None, settings)
        train_model(cached_encoder)
        references = [
            weakref.ref(cached_encoder),
            weakref.ref(cached_encoder.token_cache.on_device[samples[0].file]),
            weakref.ref(cached_encoder.model.blocks[3].mlp.fc1.weight),
        ]
        del cached_encoder
        assert [reference() for reference in references] == [None, None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("row_count", [10, 100_000])
def test_sampler_in_default_recipe_depends_on_row_count_only_with_epochs(row_count):
    def count_steps(settings):
        return create_sampler([row_count, row_count], [None, None], settings).step_count

    assert count_steps(Settings()) == Settings.steps
    assert count_steps(Settings(steps=7)) == 7
    assert count_steps(Settings(epochs=3)) == 3 * math.ceil(row_count / 32)
