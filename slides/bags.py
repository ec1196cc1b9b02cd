"""Loads each slide's bag of features for ABMIL, and feeds the bags to its training loop."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

import data
from abmil import ABMIL
from encoders.cached_encoder import CachedEncoder
from encoders.embedding_source import EmbeddingSource
from encoders.precomputed_features import PrecomputedFeatures
from inputs.feature_files import read_feature_file
from runtime.config import Settings
from slides.dataset import SlideDataset
from slides.feature_cache import FeatureCache, create_feature_cache, extract_features
from training.batches import Batches, create_sampler
from training.checkpoint import Checkpointer
from training.model import compute_probabilities

MAX_CACHED_BYTES = 1e9  # of bags that stay on the device between epochs

BagLoader = Callable[[str], Tensor]  # a sample's file -> its features (N, d)


def create_cache_loader(dataset: SlideDataset, cache: FeatureCache, adapter_name: str) -> BagLoader:
    """For slides: it reads the bags that were extracted with that adapter."""

    def load_bag(file: str) -> Tensor:
        path = cache.get_bag_path(dataset.slides[file], adapter_name)
        bag, _ = read_feature_file(str(path))
        return bag

    return load_bag


def create_file_loader(features: PrecomputedFeatures, adapter: nn.Module) -> BagLoader:
    """For feature files: it applies `adapter`, a head or nn.Identity(), to their rows."""

    @torch.no_grad()
    def load_bag(file: str) -> Tensor:
        return adapter(features.load_bag(file).to(features.device))

    return load_bag


def cache_bags(load_bag: BagLoader, device: torch.device) -> BagLoader:
    """The same bags on `device`, where the first MAX_CACHED_BYTES of them are cached."""
    cached_bags: dict[str, Tensor] = {}
    remaining_bytes = MAX_CACHED_BYTES

    def load_cached_bag(file: str) -> Tensor:
        nonlocal remaining_bytes
        if file in cached_bags:
            return cached_bags[file]
        bag = load_bag(file).to(device)
        if bag.nbytes <= remaining_bytes:
            cached_bags[file] = bag.clone()  # a copy, or it would hold its file open
            remaining_bytes -= bag.nbytes
        return bag

    return load_cached_bag


def iterate_bags(load_bag: BagLoader, files: Sequence[str]) -> Iterator[Tensor]:
    return data.prefetch_in_threads(load_bag, files, workers=1)


def compute_standardisation(load_bag: BagLoader, files: Sequence[str]) -> tuple[Tensor, Tensor]:
    """The mean (d,) and one scale of the bags' rows. Every slide weighs the same."""
    moments = [torch.var_mean(bag, 0, correction=0) for bag in iterate_bags(load_bag, files)]
    variances = torch.stack([variance for variance, _ in moments])  # (slides, d)
    means = torch.stack([mean for _, mean in moments])
    total_variance = variances.mean() + means.var(0, correction=0).mean()
    return means.mean(0), total_variance.sqrt().clamp_min(1e-12)


def create_bag_batches(
    model: ABMIL,
    load_bag: BagLoader,
    files: Sequence[str],
    y: Tensor,
    settings: Settings,
    checkpointer: Checkpointer | None,
) -> Batches:
    """One slide in each step, with balanced classes. A batch's `x` is that slide's bag."""

    def load_inputs(indices: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        step_files = [files[index] for index in indices[0].flatten().tolist()]
        for bag in iterate_bags(load_bag, step_files):
            yield bag, torch.empty(0)  # the log has no scale, since the encoder is not trained

    sampler = create_sampler([len(files)], [y], replace(settings, batch_size=1))
    return Batches(model, sampler, load_inputs, torch.GradScaler(enabled=False), checkpointer)


@torch.no_grad()
def predict_bags(
    model: ABMIL, load_bag: BagLoader, files: Sequence[str]
) -> tuple[Tensor, dict[str, Tensor]]:
    """Probabilities (n, C), and each file's attention (N,)."""
    model.eval()
    logits = []
    attention = {}
    for file, bag in zip(files, iterate_bags(load_bag, files)):
        slide_logits, slide_attention = model(bag.to(model.g.weight.device))
        logits.append(slide_logits)
        attention[file] = slide_attention.cpu()
    return compute_probabilities(torch.stack(logits)), attention


def prepare_bag_loaders(
    dataset: SlideDataset,
    encoder: EmbeddingSource,
    adapters: Mapping[str, nn.Module],
    cache_directory: Path,
    preferred_version: int,
) -> tuple[dict[str, BagLoader], FeatureCache | None]:
    """A loader for each adapter, and the cache if there is one. Slides are embedded first.

    Under torchrun, every process must call this.
    """
    if isinstance(encoder, PrecomputedFeatures):
        return {name: create_file_loader(encoder, f) for name, f in adapters.items()}, None
    assert isinstance(encoder, CachedEncoder)
    cache = create_feature_cache(cache_directory, encoder, adapters, None, preferred_version)
    extract_features(dataset, cache)
    return {name: create_cache_loader(dataset, cache, name) for name in adapters}, cache
