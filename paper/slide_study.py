"""Runs one slide-level job of a study: ABMIL on the source's slides (Table 1c)."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import nn

import data
from abmil import ABMIL
from data import Sample
from encoders.cached_encoder import CachedEncoder
from encoders.precomputed_features import PrecomputedFeatures
from paper import protocols
from paper.patch_study import (
    IN_DOMAIN_FOLD_COUNT,
    PatchStudy,
    create_stain_normaliser,
    get_adapter_name,
)
from paper.protocols import Job
from runtime.config import ABMIL_DEFAULTS
from runtime.study_options import ADAPTATION_METHODS, PROTOCOLS, STAIN_METHODS
from slides.bags import BagLoader, create_cache_loader, create_file_loader, predict_bags
from slides.dataset import SlideDataset
from slides.feature_cache import (
    FeatureCache,
    StainNormaliser,
    create_feature_cache,
    extract_features,
)
from storage.files import JsonObject
from train_slide import train_abmil
from training.metrics import compute_metrics
from training.model import load_model

ADAPTER_NAME = "only"  # each of a study's caches has one adapter


@dataclass(frozen=True)
class SlideStudy:
    patch_study: PatchStudy  # it has the encoder and the adapters
    slides: SlideDataset
    classes: list[str]
    # By sources and seed: a frozen ABMIL serves all targets.
    frozen_models: dict[tuple[tuple[str, ...], int], ABMIL] = field(default_factory=dict)


def list_slide_methods(study: SlideStudy) -> set[str]:
    """Feature files have no pixels, and only a head trained on such features can adapt them."""
    features, encoder = study.slides.features, study.patch_study.encoder
    if features is None:
        return set(PROTOCOLS["slide"].methods)
    if isinstance(encoder, PrecomputedFeatures) and encoder.files.info == features.info:
        return {"frozen", *ADAPTATION_METHODS}
    return {"frozen"}


def extract_frozen_features(study: SlideStudy) -> None:
    """Embed all slides before the jobs start. Under torchrun, every process must call this."""
    if study.slides.features is None:
        extract_features(study.slides, open_feature_cache(study, nn.Identity()))


def run_slide_job(study: SlideStudy, job: Job) -> JsonObject:
    """Train and score one job. Returns what its record adds to the fields of `job`."""
    (source_name,), (target_name,) = job.sources, job.targets
    source = study.slides.hospitals[source_name]
    target = study.slides.hospitals[target_name]
    load_bag = prepare_bags(study, source + target, nn.Identity())
    if job.protocol == "slide-in-domain":
        return {"targets": {target_name: cross_validate_abmil(study, source, load_bag, job.seed)}}

    key = job.sources, job.seed
    if key not in study.frozen_models:
        study.frozen_models[key] = train_on_slides(study, source, load_bag, job.seed)
    model = study.frozen_models[key]
    target_files = [sample.file for sample in target]
    frozen_p, _ = predict_bags(model, load_bag, target_files)

    if job.method in STAIN_METHODS:  # paper: only the target is normalised
        normaliser = create_stain_normaliser(study.patch_study, job)
        load_bag = prepare_bags(study, target, nn.Identity(), normaliser)
    elif job.method in ADAPTATION_METHODS:
        load_bag = prepare_bags(study, source + target, load_adapter(study.patch_study, job))
        model = train_on_slides(study, source, load_bag, job.seed)
    p, _ = predict_bags(model, load_bag, target_files)
    scores = compute_metrics(data.encode_labels(target, study.classes), p, frozen_p)
    return {"targets": {target_name: scores}, "failed": study.slides.failed}


def load_adapter(study: PatchStudy, slide_job: Job) -> nn.Module:
    """The f that the `da` job of the same pair, method and seed trained."""
    path = study.output.path / get_adapter_name(slide_job._replace(protocol="da"))
    return load_model(path, study.encoder, study.settings).f


def open_feature_cache(
    study: SlideStudy, f: nn.Module, normaliser: StainNormaliser | None = None
) -> FeatureCache:
    encoder = study.patch_study.encoder
    assert isinstance(encoder, CachedEncoder)
    directory = study.patch_study.output.path / "features"
    return create_feature_cache(directory, encoder, {ADAPTER_NAME: f}, normaliser)


def prepare_bags(
    study: SlideStudy,
    samples: Sequence[Sample],
    f: nn.Module,
    normaliser: StainNormaliser | None = None,
) -> BagLoader:
    """A loader for the bags of `samples` under the adapter f. Slides are embedded if necessary."""
    if study.slides.features:
        features = PrecomputedFeatures(study.slides.features, study.patch_study.encoder.device)
        return create_file_loader(features, f)
    cache = open_feature_cache(study, f, normaliser)
    for sample in samples:
        cache.extract_slide(study.slides.slides[sample.file])
    return create_cache_loader(study.slides, cache, ADAPTER_NAME)


def train_on_slides(
    study: SlideStudy, samples: Sequence[Sample], load_bag: BagLoader, seed: int
) -> ABMIL:
    settings = replace(ABMIL_DEFAULTS, seed=seed, device=study.patch_study.settings.device)
    y = data.encode_labels(samples, study.classes)
    return train_abmil(load_bag, [s.file for s in samples], y, len(study.classes), settings)


def cross_validate_abmil(
    study: SlideStudy, samples: Sequence[Sample], load_bag: BagLoader, seed: int
) -> JsonObject:
    tested_samples = []
    probabilities = []
    for train, test in protocols.split_into_folds(samples, IN_DOMAIN_FOLD_COUNT, seed):
        model = train_on_slides(study, train, load_bag, seed)
        p, _ = predict_bags(model, load_bag, [sample.file for sample in test])
        tested_samples += test
        probabilities.append(p)
    y = data.encode_labels(tested_samples, study.classes)
    return compute_metrics(y, torch.cat(probabilities))
