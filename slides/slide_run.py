"""What train_slide.py does around its loop: validation and embedding before, and scoring after."""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor, nn

import data
from abmil import ABMIL
from data import InputError, Sample
from encoders import embedding_source
from encoders.cached_encoder import CachedEncoder
from encoders.embedding_source import EmbeddingSource
from inputs import leakage
from inputs.dataset import Dataset, build_run_config, load_dataset, read_settings
from inputs.validation import require_all_classes
from runtime import distributed
from runtime.config import ABMIL_DEFAULTS, ENCODER_SETTINGS, Settings
from slides.bags import BagLoader, predict_bags, prepare_bag_loaders
from slides.content import ContentRecord, has_changed, record_content
from slides.dataset import SlideDataset, validate_slides
from slides.feature_cache import FeatureCache
from slides.thumbnails import write_thumbnails
from storage import filenames, run_config, run_directory
from storage.files import JsonObject, hash_tensors, read_json
from storage.fingerprint import compute_fingerprint
from storage.output_directory import OutputDirectory, lock_output_directory
from training import report
from training.checkpoint import Checkpointer
from training.model import get_trainable_state_dict
from training.saved_run import SavedRun, open_saved_run
from training.summary import print_summary


@dataclass(frozen=True)
class SlideRunContext:
    output: OutputDirectory
    dataset: Dataset
    slides: SlideDataset
    settings: Settings
    patch_run: SavedRun | None  # --run
    encoder: EmbeddingSource
    adapters: dict[str, nn.Module]  # `frozen`, and with --run also `adapted`
    cache_directory: Path
    training_record: leakage.TrainingRecord
    hospital_metadata: dict[str, JsonObject]
    is_finished: bool  # an earlier command finished this run, and its summary has been printed


# ---- Before training -----------------------------------------------------------------------------


@contextmanager
def open_slide_run(args: argparse.Namespace) -> Iterator[SlideRunContext]:
    """Lock the output directory, validate all input, and load the encoder. No slide is embedded.

    Raises InputError for bad input, or if --out holds another run.
    """
    default_name = run_directory.format_directory_name("slide", args.source, args.target)
    directory = args.out or Path("runs", default_name)
    if args.run and directory.resolve() == args.run.resolve():
        raise InputError("--out is the directory of --run, which is read. Choose another --out")
    with lock_output_directory(directory, "run") as output:
        patch_run = open_saved_run(args.run, args) if args.run else None
        dataset = load_dataset(args, ("slides", "features"), output)
        settings = resolve_settings(args, dataset, patch_run)
        expected_features = patch_run.config.features if patch_run else None
        slides = validate_slides(dataset.hospitals, dataset.kind, expected_features)
        earlier_record = patch_run.training_record if patch_run else None
        source_samples = list_source_samples(dataset, slides)
        record = leakage.build_training_record(source_samples, dataset.kind, earlier_record)
        hospital_metadata = {}
        for name in dataset.targets:
            if patch_run:
                reject_trained_target(patch_run, slides.listed[name], dataset.kind, bool(args.data))
            hospital_metadata[name] = leakage.compare_target(
                record, slides.listed[name], dataset.kind
            )

        config = build_run_config("slide", dataset, settings)
        config = replace(config, data=compute_fingerprint(slides.hospitals, ordered=True))
        adapters: dict[str, nn.Module] = {"frozen": nn.Identity()}
        if patch_run:
            encoder = patch_run.load_encoder(slides.features)
            adapters["adapted"] = patch_run.load_patch_model(encoder).f
            adapter_hash = hash_tensors(get_trainable_state_dict(adapters["adapted"]))
            config = replace(config, run=patch_run.config, adapted=adapter_hash)
        else:
            encoder = embedding_source.load_embedding_source(
                slides.features,
                embedding_source.disable_token_cache(settings),
                run_config.get_stored_precision(output, args.overwrite),
            )
        config = embedding_source.record_embedding_source(config, encoder)

        yield SlideRunContext(
            output=output,
            dataset=dataset,
            slides=slides,
            settings=settings,
            patch_run=patch_run,
            encoder=encoder,
            adapters=adapters,
            cache_directory=args.features or output.path / "features",
            training_record=record,
            hospital_metadata=hospital_metadata,
            is_finished=start_on_rank_zero(output, config, args.overwrite, slides),
        )


def resolve_settings(
    args: argparse.Namespace, dataset: Dataset, patch_run: SavedRun | None
) -> Settings:
    """The settings that the run will use. With --run, the encoder is that run's."""
    settings = read_settings(args, ABMIL_DEFAULTS, dataset)
    embedding_source.validate_settings(settings, dataset.kind)
    if patch_run is None:
        return settings
    if patch_run.uses_feature_files and dataset.kind != "features":
        raise InputError(f"{args.run} was trained on feature files, so it needs those")
    if not patch_run.uses_feature_files and dataset.kind == "features":
        raise InputError(
            f"{args.run} was trained on images, so it needs slides. train_da.py takes either"
        )
    stored = {name: getattr(patch_run.config.settings, name) for name in ENCODER_SETTINGS}
    return settings.apply_values(stored).apply_args(args)


def list_source_samples(dataset: Dataset, slides: SlideDataset) -> list[Sample]:
    """The labelled source slides that can be used. Raises InputError if a class has none."""
    samples = data.flatten_samples(slides.hospitals, dataset.sources)
    require_all_classes(samples, dataset.classes)
    return [sample for sample in samples if sample.label]


def reject_trained_target(
    patch_run: SavedRun, samples: list[Sample], kind: str, match_name: bool
) -> None:
    metadata = leakage.compare_with_training_data(
        patch_run.training_record, samples, kind, match_name
    )
    if metadata["role"] == "source":
        raise InputError(
            f"{patch_run.directory} was trained on the labels of {samples[0].hospital}, so that "
            "cannot be a target. Use another run, or predict it with eval.py, "
            "which reports it as a source"
        )


def start_on_rank_zero(
    output: OutputDirectory, config: run_config.RunConfig, overwrite: bool, slides: SlideDataset
) -> bool:
    """Create or resume the run, and tell every process whether it has already finished."""
    is_rank_zero = distributed.get_rank() == 0
    is_finished = False
    if is_rank_zero:
        is_finished = run_directory.create_or_resume_run(
            output, config, overwrite, slides.hospitals, find_changed_slides(output, slides)
        )
    is_finished = distributed.broadcast_value(is_finished)
    if is_finished and is_rank_zero:
        print_summary(output.path, was_finished=True)
    return is_finished


def find_changed_slides(output: OutputDirectory, slides: SlideDataset) -> list[str]:
    """The files that have changed since the run embedded them, in bytes that `digest` omits."""
    if not output.is_tracked(filenames.SLIDE_HASHES):
        return []
    stored = read_json(output.path / filenames.SLIDE_HASHES)
    changed_files = []
    for sample in data.flatten_samples(slides.hospitals):
        records = [ContentRecord(*values) for values in stored.get(sample.digest, [])]
        if records and has_changed(slides.slides[sample.file], records):
            changed_files.append(sample.file)
    return changed_files


def write_slide_hashes(output: OutputDirectory, slides: SlideDataset, cache: FeatureCache) -> None:
    """By each slide's digest, which does not change when the slide moves."""
    records = defaultdict(list)
    for sample in data.flatten_samples(slides.hospitals):
        slide = slides.slides[sample.file]
        stored = cache.read_content_record(slide)
        record = record_content(slide, stored)
        if stored is None:  # an earlier release cached its features
            cache.store_content_record(slide, record)
        records[sample.digest].append(record)
    output.write_json(filenames.SLIDE_HASHES, records)


def embed_slides(run: SlideRunContext) -> tuple[dict[str, BagLoader], FeatureCache | None]:
    """A loader of bags for each adapter. Under torchrun, every process must call this."""
    if isinstance(run.encoder, CachedEncoder):
        microns = run.encoder.model.spec.microns
        distributed.print_on_rank_zero(f"{run.encoder}; patches of {microns:g} microns")
    loaders, cache = prepare_bag_loaders(
        run.slides, run.encoder, run.adapters, run.cache_directory, run_config.FEATURE_VERSION
    )
    if cache and distributed.get_rank() == 0:
        write_slide_hashes(run.output, run.slides, cache)
    return loaders, cache


def get_path_prefix(run: SlideRunContext, adapter_name: str) -> str:
    """Beside an adapted model, the frozen one has a subdirectory."""
    return filenames.FROZEN_PREFIX if run.patch_run and adapter_name == "frozen" else ""


def create_checkpointer(run: SlideRunContext, adapter_name: str) -> Checkpointer:
    return Checkpointer(run.output, get_path_prefix(run, adapter_name))


# ---- After training ------------------------------------------------------------------------------


def finish_slide_run(
    run: SlideRunContext,
    models: dict[str, ABMIL],
    loaders: dict[str, BagLoader],
    cache: FeatureCache | None,
) -> None:
    """Save each adapter's ABMIL, and score the targets. Only here are their labels read."""
    output, dataset = run.output, run.dataset
    for name, model in models.items():
        path = get_path_prefix(run, name) + filenames.ABMIL
        output.write_tensors(path, get_trainable_state_dict(model))
    predictions, attention = predict_hospitals(
        models, loaders, {name: run.slides.hospitals[name] for name in dataset.targets}
    )
    corrupt_patch_counts = write_thumbnails(output, run.slides, cache, attention) if cache else None
    results = report.Results(
        predictions=predictions,
        hospital_metadata=run.hospital_metadata,
        listed_samples=data.flatten_samples(run.slides.listed, dataset.targets),
        valid_hospitals=run.slides.hospitals,
        failed=run.slides.failed,
        training_record=run.training_record,
        corrupt_patch_counts=corrupt_patch_counts,
    )

    if run.patch_run:
        # The adapter is copied, so that this directory alone can predict.
        adapter_path = run.patch_run.directory / filenames.ADAPTER
        output.write_bytes(filenames.ADAPTER, adapter_path.read_bytes())
        frozen_predictions = [
            report.Predictions(samples, frozen_p)
            for samples, _, frozen_p in predictions.values()
            if frozen_p is not None
        ]
        listed_samples = report.remove_trained_labels(results, dataset.kind).listed_samples
        filename = filenames.FROZEN_PREFIX + filenames.PREDICTIONS
        report.write_predictions(
            output, listed_samples, frozen_predictions, dataset.classes, filename
        )
    output.write_json(filenames.TRAINING_RECORD, run.training_record)
    report.write_results(output, dataset, results)
    print_summary(output.path)


def predict_hospitals(
    models: dict[str, ABMIL], loaders: dict[str, BagLoader], hospitals: data.Hospitals
) -> tuple[dict[str, report.Predictions], dict[str, Tensor]]:
    """Predictions and attention: the `adapted` model's beside the `frozen` one's, or either's."""
    main_name = "adapted" if "adapted" in models else "frozen"
    predictions = {}
    attention: dict[str, Tensor] = {}
    for hospital, samples in hospitals.items():
        files = [sample.file for sample in samples]
        p, hospital_attention = predict_bags(models[main_name], loaders[main_name], files)
        attention |= hospital_attention
        frozen_p = None
        if len(models) > 1:
            frozen_p, _ = predict_bags(models["frozen"], loaders["frozen"], files)
        predictions[hospital] = report.Predictions(samples, p, frozen_p)
    return predictions, attention
