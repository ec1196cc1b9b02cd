"""What training needs of an encoder or of feature files, and the choice between the two."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol, TypeVar

import torch
from torch import Tensor, nn

import vit
from data import Hospitals, Sample
from encoders.cached_encoder import CachedEncoder, create_cached_encoder
from encoders.precomputed_features import PrecomputedFeatures
from inputs.feature_files import ValidatedFeatures, validate_feature_files
from inputs.validation import FailedFiles, ValidatedImages, validate_images
from runtime.config import Settings
from runtime.device import select_device, select_precision
from storage.run_config import FeatureInfo, RunConfig, StudyConfig

ValidatedFiles = ValidatedImages | ValidatedFeatures
ConfigType = TypeVar("ConfigType", RunConfig, StudyConfig)


class EmbeddingSource(Protocol):
    """Implemented by CachedEncoder and PrecomputedFeatures."""

    device: torch.device

    @property
    def d(self) -> int:
        """The width of an embedding."""

    @property
    def dtype(self) -> torch.dtype:
        """The precision in which embeddings are computed. They are returned in fp32."""

    def list_rows(self, samples: Sequence[Sample], equal_counts: bool = True) -> list[Sample]:
        """The rows to train on: the patches themselves, or rows sampled from feature files."""

    def embed_rows(self, rows: Sequence[Sample]) -> Tensor:
        """Frozen embeddings (n, d) of rows from `list_rows`, on `device`."""

    def predict_samples(
        self, models: Sequence[nn.Module], samples: Sequence[Sample]
    ) -> list[Tensor]:
        """Each model's output (n, ...) for each sample, without gradients."""


def validate_settings(settings: Settings, kind: str) -> None:
    """Reject a mistyped --device, --model or --weights before files of that `kind` are read."""
    select_precision(settings)
    if kind != "features":
        vit.validate_source(settings.model, settings.weights)


def validate_files(
    hospitals: Hospitals, kind: str, expected_features: FeatureInfo | None = None
) -> ValidatedFiles:
    """Validate patches or feature files. It needs no encoder, so it precedes any download."""
    if kind == "features":
        return validate_feature_files(hospitals, expected_features)
    return validate_images(hospitals)


def load_embedding_source(
    files: ValidatedFiles | None,
    settings: Settings,
    stored_precision: str | None = None,
    prefer_fp32_on_cpu: bool = False,
    spec: vit.Spec | None = None,
) -> EmbeddingSource:
    """The feature files themselves if `files` are such, and else the encoder of `settings`.

    `files` is None for slides. `spec` is a saved run's, and overrides --spec and --img-size.
    `select_precision` explains the other parameters. Raises vit.CheckpointError.
    """
    if isinstance(files, ValidatedFeatures):
        return PrecomputedFeatures(files, select_device(settings))
    precision = select_precision(settings, stored_precision, prefer_fp32_on_cpu)
    if spec:
        model = vit.load(settings.model, settings.weights, spec=spec)
    else:
        model = vit.load(settings.model, settings.weights, settings.img_size, **settings.spec or {})
    return create_cached_encoder(
        model, settings, precision, files.decoded_images if files else None
    )


def disable_token_cache(settings: Settings) -> Settings:
    """For commands in which each patch passes through the encoder once."""
    return replace(settings, cache_gb=0)


def set_patch_microns(settings: Settings, microns: float) -> Settings:
    """Cut slides at the size of the training patches, unless --spec gives another."""
    return replace(settings, spec={"microns": microns} | (settings.spec or {}))


def get_failed_files(files: ValidatedFiles) -> FailedFiles:
    return files.failed if isinstance(files, ValidatedFeatures) else {}  # a bad image is an error


def record_embedding_source(config: ConfigType, source: EmbeddingSource) -> ConfigType:
    """`config`, with the identity of `source`, and with local weights as absolute paths."""
    settings = config.settings
    if isinstance(source, PrecomputedFeatures):
        settings = replace(settings, model=source.files.info.encoder, weights=None)
        return replace(config, settings=settings, features=source.files.info)
    assert isinstance(source, CachedEncoder)
    if settings.weights:
        settings = replace(settings, weights=str(Path(settings.weights).absolute()))
    if settings.model not in vit.PRESETS and Path(settings.model).exists():
        settings = replace(settings, model=str(Path(settings.model).absolute()))
    settings = replace(settings, precision=source.precision)
    return replace(config, settings=settings, encoder=source.info)
