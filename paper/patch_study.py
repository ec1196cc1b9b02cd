"""Runs one patch-level job of a study. The encoder and its caches serve all jobs.

On feature files, each row is a patch with its slide's label, and every adapter is the head.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

import data
from data import Hospitals, InputError, Sample, flatten_samples
from encoders.cached_encoder import PREDICTION_BATCH_SIZE, CachedEncoder
from encoders.embedding_source import EmbeddingSource
from paper import invariance, protocols, stain
from paper.protocols import Job
from runtime.config import Settings
from runtime.study_options import ADAPTATION_METHODS, ROBUST_METHODS, STAIN_METHODS
from slides.feature_cache import StainNormaliser
from storage.files import JsonObject
from storage.output_directory import OutputDirectory
from train_da import adapt_encoder
from train_dg import generalise_encoder
from training import robust_recipe
from training.batches import create_batches
from training.domains import Domain, build_domain
from training.metrics import compute_metrics
from training.model import (
    PatchClassifier,
    build_model,
    compute_probabilities,
    fit_source_probe,
    get_trainable_state_dict,
)

IN_DOMAIN_FOLD_COUNT = 5
STAIN_CANDIDATE_COUNT = 64  # patches of each source, of which one becomes the stain reference


@dataclass(frozen=True)
class PatchStudy:
    output: OutputDirectory
    encoder: EmbeddingSource
    classes: list[str]
    settings: Settings
    dg_settings: Settings  # the same, with generalisation's batch size and steps
    robust_lr_lora: float  # in adaptation
    robust_dg_lam: float
    pools: Hospitals  # all labelled rows of each hospital
    balanced_sets: Hospitals  # up to `set_size` of each pool, the same for every seed
    set_size: int
    neighbour_count: int  # of the Robustness Index


def run_patch_job(study: PatchStudy, job: Job) -> JsonObject:
    """Train and score one job. Returns what its record adds to the fields of `job`."""
    if job.protocol.endswith("in-domain"):
        return {"targets": cross_validate_probe(study, job)}
    encoder, classes = study.encoder, study.classes
    target_rows, test_sets = select_target_rows(study, job)
    sources = [build_domain(encoder, study.balanced_sets[name], classes) for name in job.sources]
    probe = fit_source_probe(sources, len(classes))
    model, log = train_model(study, job, sources, target_rows, probe)

    record: JsonObject = {"log": log, "targets": {}}
    for name, rows in test_sets.items():
        logits, frozen_logits = encoder.predict_samples([model, probe], rows)
        if job.method in STAIN_METHODS:
            logits = predict_stain_normalised(study, job, rows, probe)
        y = data.encode_labels(rows, classes)
        p, frozen_p = compute_probabilities(logits), compute_probabilities(frozen_logits)
        record["targets"][name] = compute_metrics(y, p, frozen_p)
    if job.protocol == "da" and job.method in ADAPTATION_METHODS:
        record["robustness"] = measure_robustness(study, job, model.f)
        study.output.write_tensors(get_adapter_name(job), get_trainable_state_dict(model))
    return record


def get_adapter_name(job: Job) -> str:
    return f"adapters/{job.name}.safetensors"


def select_target_rows(study: PatchStudy, job: Job) -> tuple[list[Sample] | None, Hospitals]:
    """The unlabelled rows to adapt to, which are None in generalisation, and the test sets."""
    test_sets = {name: study.balanced_sets[name] for name in job.targets}
    if job.protocol == "dg":
        return None, test_sets
    (name,) = job.targets
    pool, size = study.pools[name], study.set_size
    if job.protocol == "held-out":
        seen, unseen = protocols.split_into_folds(pool, 2, job.seed)[0]
        test_rows = protocols.draw_samples(unseen, size, job.seed)
        return protocols.draw_samples(seen, size, job.seed), {name: test_rows}
    if job.ratio == protocols.BALANCED:
        return test_sets[name], test_sets
    rows = protocols.draw_samples(pool, size, job.seed, study.classes[job.rare], job.ratio)
    if job.protocol == "unbalanced" or protocols.lacks_class(job.ratio):
        return rows, {name: rows}
    return rows, test_sets


def get_job_settings(study: PatchStudy, job: Job) -> Settings:
    settings = study.dg_settings if job.protocol == "dg" else study.settings
    recipe = "robust" if job.method in ROBUST_METHODS else "paper"
    settings = replace(settings, seed=job.seed, recipe=recipe)
    if recipe == "robust" and job.protocol != "dg":
        settings = replace(settings, lr_lora=study.robust_lr_lora)
    if job.method == "head":
        return replace(settings, adapter="head")
    if job.method in STAIN_METHODS:
        return replace(settings, adapter="none")
    if job.method.endswith("source-only"):
        return replace(settings, lam=0.0)
    if job.method == "robust" and job.protocol == "dg":
        return replace(settings, lam=study.robust_dg_lam)
    return settings


def train_model(
    study: PatchStudy,
    job: Job,
    sources: list[Domain],
    target_rows: list[Sample] | None,
    probe: nn.Linear,
) -> tuple[PatchClassifier, list[JsonObject]]:
    """The model and its log, through the functions that the training scripts call."""
    encoder, settings = study.encoder, get_job_settings(study, job)
    if settings.adapter == "none":
        return PatchClassifier(nn.Identity(), probe), []
    targets = [] if target_rows is None else [build_domain(encoder, target_rows, classes=None)]
    if settings.recipe == "paper":
        model = build_model(encoder, sources, len(study.classes), settings)
        batches = create_batches(model, sources + targets, encoder, settings)
        train_encoder = adapt_encoder if targets else generalise_encoder
        train_encoder(model.f, model.g, batches, settings)
        return model, batches.logger.log
    if not targets:
        return robust_recipe.generalise_model(encoder, sources, probe, settings)
    result = robust_recipe.adapt_model(encoder, sources, targets[0], probe, settings)
    return result.model, result.log


def cross_validate_probe(study: PatchStudy, job: Job) -> dict[str, JsonObject]:
    """Cross-validate over the job's sources together, and score each of them."""
    encoder, classes = study.encoder, study.classes
    rows = flatten_samples(study.balanced_sets, job.sources)
    tested_rows = []
    probabilities = []
    for train, test in protocols.split_into_folds(rows, IN_DOMAIN_FOLD_COUNT, job.seed):
        parts = [[row for row in train if row.hospital == name] for name in job.sources]
        sources = [build_domain(encoder, part, classes) for part in parts if part]
        (logits,) = encoder.predict_samples([fit_source_probe(sources, len(classes))], test)
        tested_rows += test
        probabilities.append(compute_probabilities(logits))

    y = data.encode_labels(tested_rows, classes)
    p = torch.cat(probabilities)
    scores = {}
    for name in job.sources:
        is_member = torch.tensor([row.hospital == name for row in tested_rows])
        scores[name] = compute_metrics(y[is_member], p[is_member])
    return scores


def create_stain_normaliser(study: PatchStudy, job: Job) -> StainNormaliser:
    """It normalises to a typical source patch. Raises InputError if none has enough tissue."""
    assert isinstance(study.encoder, CachedEncoder)
    candidates = [study.balanced_sets[name][:STAIN_CANDIDATE_COUNT] for name in job.sources]
    pixels = study.encoder.images.load_pixels([row.file for rows in candidates for row in rows])
    try:
        reference = stain.select_reference(pixels)
    except ValueError as error:
        raise InputError(f"{error}. Omit {job.method} from --methods") from None
    return StainNormaliser(job.method, stain.METHODS[job.method], reference)


def predict_stain_normalised(
    study: PatchStudy, job: Job, rows: Sequence[Sample], probe: nn.Linear
) -> Tensor:
    """The probe's logits (n, C) after stain normalisation."""
    encoder = study.encoder
    assert isinstance(encoder, CachedEncoder)
    normaliser = create_stain_normaliser(study, job)
    logits = []
    for start in range(0, len(rows), PREDICTION_BATCH_SIZE):
        files = [row.file for row in rows[start : start + PREDICTION_BATCH_SIZE]]
        pixels = normaliser.normalise_images(encoder.images.load_pixels(files).to(encoder.device))
        logits += encoder.predict_batch([probe], encoder.compute_tokens(pixels))
    return torch.cat(logits)


def measure_robustness(study: PatchStudy, job: Job, f: nn.Module) -> JsonObject:
    """Figure 3's measures before and after adaptation. One pair's embeddings are kept for t-SNE."""
    rows = flatten_samples(study.balanced_sets)
    pair = (*job.sources, *job.targets)
    embeddings = {"frozen": study.encoder.embed_rows(rows)}
    (embeddings["adapted"],) = study.encoder.predict_samples([f], rows)
    result: JsonObject = {
        name: invariance.measure_invariance(z, rows, pair, study.neighbour_count)
        for name, z in embeddings.items()
    }
    if pair == tuple(study.balanced_sets)[:2]:  # the first pair, so that it is not cherry-picked
        indices = [index for index, row in enumerate(rows) if row.hospital in pair]
        filename = f"embeddings/{job.name}.safetensors"
        study.output.write_tensors(filename, {name: z[indices] for name, z in embeddings.items()})
        result["drawn"] = {
            "file": filename,
            "hospital": [rows[index].hospital for index in indices],
            "class": [rows[index].label for index in indices],
        }
    return result
