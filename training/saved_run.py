"""A finished run on disk, as a working model."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

import vit
from data import InputError
from encoders.cached_encoder import CachedEncoder
from encoders.embedding_source import (
    EmbeddingSource,
    ValidatedFiles,
    disable_token_cache,
    load_embedding_source,
)
from inputs.leakage import TrainingRecord
from runtime.arguments import format_flag
from runtime.config import Settings
from runtime.device import select_precision
from storage import filenames, migration
from storage.files import read_json, read_tensors
from storage.run_config import RunConfig, read_config
from training.model import PatchClassifier, load_model, load_trainable_state_dict

PATCH_RUN_KINDS = ("da", "dg")
ALL_RUN_KINDS = ("da", "dg", "slide")


@dataclass(frozen=True)
class SavedRun:
    directory: Path
    config: RunConfig
    settings: Settings  # to load it with: its encoder, and this command's hardware flags
    training_record: TrainingRecord

    @property
    def uses_feature_files(self) -> bool:
        return self.config.encoder is None

    @property
    def patch_microns(self) -> float | None:
        """The side of its training patches, if that is known."""
        return (self.config.settings.spec or {}).get("microns")

    def load_encoder(self, files: ValidatedFiles | None) -> EmbeddingSource:
        """Its base encoder, or the feature files. Raises InputError for other base weights."""
        info = self.config.encoder
        if info is None:
            return load_embedding_source(files, self.settings)
        stored_precision = self.config.settings.precision
        encoder = load_embedding_source(
            files,
            self.settings,
            stored_precision,
            prefer_fp32_on_cpu=stored_precision == "auto",  # the run did not record its precision
            spec=vit.Spec(**info.spec),  # not the preset's, which a later release may change
        )
        assert isinstance(encoder, CachedEncoder)
        if encoder.info.sha256 != info.sha256:
            raise InputError(
                f"the run was trained on other base weights than {encoder.model.file}. "
                "Name them in --weights"
            )
        return encoder

    def load_patch_model(self, encoder: EmbeddingSource) -> PatchClassifier:
        """A slide run has a copy of the patch model that it was given."""
        patch_config = self.config.run or self.config
        return load_model(self.directory / filenames.ADAPTER, encoder, patch_config.settings)

    def load_probe(self, encoder: EmbeddingSource) -> nn.Linear | None:
        """The frozen probe, if the run stored one."""
        path = self.directory / filenames.PROBE
        if not path.exists():
            return None
        probe = nn.Linear(encoder.d, len(self.config.classes))
        load_trainable_state_dict(probe, read_tensors(path))
        return probe.to(encoder.device)


def open_saved_run(
    directory: Path, args: argparse.Namespace, kinds: Sequence[str] = PATCH_RUN_KINDS
) -> SavedRun:
    """`args` may set the device and the precision, and say where the base weights now are.

    Raises InputError unless `directory` holds a finished run of one of `kinds`.
    """
    config = read_config(directory)
    if not isinstance(config, RunConfig) or config.kind not in kinds:
        scripts = " or ".join(f"train_{kind}.py" for kind in kinds)
        raise InputError(f"{directory} is not a run of {scripts}")
    if not (directory / filenames.METRICS).exists():
        raise InputError(
            f"{directory} has not finished. Run its training command again to resume it"
        )
    for name in ("model", "spec", "img_size"):
        if name in args:
            raise InputError(f"a run fixes its encoder, so omit {format_flag(name)}")
    weights_path = directory / (filenames.ABMIL if config.kind == "slide" else filenames.ADAPTER)
    if not weights_path.exists():
        raise InputError(f"the run's weights are missing: {weights_path} does not exist")

    settings = disable_token_cache(Settings())
    if config.encoder:
        settings = replace(settings, model=config.settings.model, weights=config.settings.weights)
    settings = settings.apply_args(args)
    select_precision(settings)  # rejects a bad --device before any file is read
    return SavedRun(directory, config, settings, read_training_record(directory))


def read_training_record(directory: Path) -> TrainingRecord:
    if (directory / filenames.TRAINING_RECORD).is_file():
        return read_json(directory / filenames.TRAINING_RECORD)
    return migration.build_training_record(read_json(directory / filenames.CONFIG))
