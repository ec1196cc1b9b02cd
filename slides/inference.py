"""Applies a saved run to slides: ABMIL's predictions, or maps from a patch-level model."""

import glob
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from abmil import ABMIL
from data import InputError, Sample
from encoders.cached_encoder import CachedEncoder
from encoders.embedding_source import EmbeddingSource
from runtime import distributed
from slides import heatmaps
from slides.bag_file import iterate_feature_chunks, read_bag_info
from slides.bags import prepare_bag_loaders
from slides.dataset import SlideDataset
from slides.feature_cache import THUMBNAIL_FILENAME, FeatureCache
from slides.slide_run import predict_hospitals
from slides.thumbnails import write_thumbnails
from storage import filenames
from storage.files import read_tensors
from storage.output_directory import OutputDirectory
from training.model import compute_probabilities, load_trainable_state_dict
from training.report import Predictions
from training.saved_run import SavedRun

MAP_SUFFIXES = (".csv", ".geojson", ".png")


class SlidePredictions(NamedTuple):
    by_hospital: dict[str, Predictions]
    corrupt_patch_counts: dict[str, int] | None  # None for feature files


def predict_with_abmil(
    run: SavedRun,
    encoder: EmbeddingSource,
    slides: SlideDataset,
    cache_directory: Path,
    output: OutputDirectory,
) -> SlidePredictions | None:
    """Apply a run of train_slide.py. Processes other than rank 0 only embed, and return None."""
    main_model = load_abmil(run.directory / filenames.ABMIL, encoder)
    models = {"frozen": main_model}
    adapters: dict[str, nn.Module] = {"frozen": nn.Identity()}
    if run.config.adapted:
        models = {"adapted": main_model}
        adapters = {"adapted": run.load_patch_model(encoder).f}
        frozen_path = run.directory / filenames.FROZEN_PREFIX / filenames.ABMIL
        if frozen_path.exists():
            models["frozen"] = load_abmil(frozen_path, encoder)
            adapters["frozen"] = nn.Identity()

    print_patch_size(encoder, is_known=True)
    version = run.config.feature_version
    loaders, cache = prepare_bag_loaders(slides, encoder, adapters, cache_directory, version)
    if distributed.get_rank() > 0:
        return None
    predictions, attention = predict_hospitals(models, loaders, slides.hospitals)
    corrupt_patch_counts = write_thumbnails(output, slides, cache, attention) if cache else None
    return SlidePredictions(predictions, corrupt_patch_counts)


def load_abmil(path: Path, encoder: EmbeddingSource) -> ABMIL:
    state = read_tensors(path)
    trained_width = len(state["f.mean"])
    if trained_width != encoder.d:
        raise InputError(
            f"the features are {encoder.d} wide, but {path} was trained on {trained_width}"
        )
    model = ABMIL(encoder.d, len(state["g.bias"]))
    load_trainable_state_dict(model, state)
    return model.to(encoder.device)


def print_patch_size(encoder: EmbeddingSource, is_known: bool) -> None:
    if isinstance(encoder, CachedEncoder):
        message = f"patches of {encoder.model.spec.microns:g} microns"
        if not is_known:
            message += " (the encoder's usual size: the run does not know that of its own patches)"
        distributed.print_on_rank_zero(message)


# ---- Maps ----------------------------------------------------------------------------------------


def list_map_patterns(slides: SlideDataset) -> list[str]:
    """Glob patterns for the files that `predict_with_maps` writes."""
    stems = slides.output_stems.values()
    return [f"maps/{glob.escape(stem)}{suffix}" for stem in stems for suffix in MAP_SUFFIXES]


def predict_with_maps(
    run: SavedRun,
    encoder: EmbeddingSource,
    slides: SlideDataset,
    cache_directory: Path,
    output: OutputDirectory,
) -> SlidePredictions | None:
    """Map each slide with a patch-level run. A slide's prediction is the mean over its patches.

    Processes other than rank 0 only embed, and return None.
    """
    model = run.load_patch_model(encoder)
    probe = run.load_probe(encoder)
    adapters = {"adapted": model.f}
    if probe:
        adapters["frozen"] = nn.Identity()
    print_patch_size(encoder, is_known=bool(run.patch_microns))
    version = run.config.feature_version
    _, cache = prepare_bag_loaders(slides, encoder, adapters, cache_directory, version)
    assert cache is not None
    if distributed.get_rank() > 0:
        return None

    print(f"The maps go to {output.path / 'maps'}")
    predictions = {}
    for hospital, samples in slides.hospitals.items():
        means, frozen_means = [], []
        for sample in samples:
            slide = slides.slides[sample.file]
            p = classify_patches(model.g, cache.get_bag_path(slide, "adapted"))
            write_map(output, sample, p.numpy(), run.config.classes, slides, cache)
            means.append(p.mean(0))
            if probe:
                frozen_p = classify_patches(probe, cache.get_bag_path(slide, "frozen"))
                frozen_means.append(frozen_p.mean(0))
        frozen = torch.stack(frozen_means) if probe else None
        predictions[hospital] = Predictions(samples, torch.stack(means), frozen)
    return SlidePredictions(predictions, write_thumbnails(output, slides, cache, attention={}))


@torch.no_grad()
def classify_patches(classifier: nn.Linear, bag_path: Path) -> Tensor:
    """Probabilities (N, C) for the rows of a cached bag."""
    chunks = iterate_feature_chunks(bag_path, len(read_bag_info(bag_path).coords))
    logits = [classifier(z.to(classifier.weight.device)) for z in chunks]
    return compute_probabilities(torch.cat(logits))


def write_map(
    output: OutputDirectory,
    sample: Sample,
    p: np.ndarray,
    classes: list[str],
    slides: SlideDataset,
    cache: FeatureCache,
) -> None:
    """Write one slide's probabilities p (N, C) as a table, as GeoJSON and as an image."""
    slide = slides.slides[sample.file]
    stem = f"maps/{slides.output_stems[sample.file]}"
    bag = read_bag_info(cache.get_bag_path(slide, "adapted"))
    rows = [["x", "y", "prediction", *(f"p_{name}" for name in classes)]]
    for (x, y), patch_p in zip(bag.coords.tolist(), p):
        rows.append([x, y, classes[patch_p.argmax()], *(f"{value:.6g}" for value in patch_p)])
    output.write_csv(f"{stem}.csv", rows)

    geojson = heatmaps.encode_geojson(p, classes, bag.coords, bag.side, slide)
    output.write_bytes(f"{stem}.geojson", geojson)
    with Image.open(cache.get_slide_directory(slide) / THUMBNAIL_FILENAME) as thumbnail:
        image = heatmaps.render_classes(
            thumbnail, p, classes, bag.coords, bag.side, bag.width, slide
        )
    with output.write_file(f"{stem}.png") as partial_path:
        image.save(partial_path, "PNG")
