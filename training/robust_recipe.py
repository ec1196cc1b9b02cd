"""Connects the default recipe in robust/ to the commands' encoders, batches and settings."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from encoders.embedding_source import EmbeddingSource
from inputs.target_labels import TargetLabels, encode_target_labels
from robust.recipe import Hyperparameters, adapt_classifier, generalise_classifier
from robust.teacher import Teacher, build_teacher
from runtime.config import Settings
from storage.files import JsonObject
from storage.output_directory import OutputDirectory
from training.batches import create_batches
from training.domains import Domain
from training.model import PatchClassifier, build_model


class AdaptationResult(NamedTuple):
    model: PatchClassifier
    log: list[JsonObject]  # empty if nothing was trained
    teacher: Teacher


def adapt_model(
    encoder: EmbeddingSource,
    sources: Sequence[Domain],
    target: Domain,
    probe: nn.Linear,
    settings: Settings,
    output: OutputDirectory | None = None,
    target_labels: TargetLabels | None = None,
) -> AdaptationResult:
    """If the teacher is not reliable, the model is the frozen probe, untrained."""
    teacher = build_teacher(
        probe,
        [source.z for source in sources],
        [source.get_labels() for source in sources],
        target.z,
        encode_target_labels(target_labels, target.rows) if target_labels else None,
        target_groups=target.groups,
        source_groups=[source.groups for source in sources],
    )
    model = build_model(encoder, sources, probe.out_features, settings)
    batches = create_batches(model, [*sources, target], encoder, settings, output)

    def embed_target() -> Tensor:
        (z,) = encoder.predict_samples([model.f], target.rows)
        return z

    hyperparameters = get_hyperparameters(settings)
    adapt_classifier(model.f, model.g, probe, teacher, batches, hyperparameters, embed_target)
    return AdaptationResult(model.eval(), batches.logger.log, teacher)


def generalise_model(
    encoder: EmbeddingSource,
    sources: Sequence[Domain],
    probe: nn.Linear,
    settings: Settings,
    output: OutputDirectory | None = None,
) -> tuple[PatchClassifier, list[JsonObject]]:
    """The model trained on `sources` alone, and its log."""
    model = build_model(encoder, sources, probe.out_features, settings)
    batches = create_batches(model, sources, encoder, settings, output)
    generalise_classifier(model.f, model.g, probe, batches, get_hyperparameters(settings))
    return model, batches.logger.log


def get_hyperparameters(settings: Settings) -> Hyperparameters:
    return Hyperparameters(settings.lam, settings.lr, settings.lr_adapter, settings.weight_decay)


def describe_decision(teacher: Teacher) -> JsonObject:
    """The entries that the recipe adds to its target in metrics.json."""
    labels = teacher.pseudo_labels
    return {
        "adapted": teacher.is_reliable,
        "decision": teacher.decision,
        "trust": labels.confidence if labels.is_reliable else 0.0,
        "estimated_shares": labels.proportions.tolist(),
        "overlap": labels.overlap,
    }
