"""What train_da.py and train_dg.py do around their loops: validation before, and scoring after."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor, nn

import data
from data import Hospitals, InputError, Sample
from encoders import embedding_source
from encoders.embedding_source import EmbeddingSource
from encoders.precomputed_features import PrecomputedFeatures
from inputs import discovery, leakage, validation
from inputs.dataset import Dataset, build_run_config, load_dataset, read_settings
from inputs.feature_files import ValidatedFeatures, read_feature_file
from inputs.target_labels import TargetLabels, hash_target_labels, read_target_labels
from lmmd import choose_backend
from robust.pseudo_labels import validate_size
from robust.sampler import DomainBatchSampler
from robust.teacher import Teacher
from runtime.config import Settings, apply_robust_da_defaults, get_robust_dg_lam
from storage import filenames, run_config, run_directory
from storage.files import JsonObject
from storage.fingerprint import compute_fingerprint
from storage.output_directory import OutputDirectory, lock_output_directory
from training import report
from training.batches import create_sampler
from training.cross_validation import cross_validate_probe
from training.domains import Domain, build_domain
from training.label_candidates import write_label_candidates
from training.model import PatchClassifier, compute_probabilities, get_trainable_state_dict
from training.robust_recipe import describe_decision
from training.schedule import describe_lambda
from training.summary import print_summary

SCORED_SOURCE_PATCHES = 500  # of each source: it was trained on, so a sample is enough


@dataclass(frozen=True)
class PatchRunContext:
    output: OutputDirectory
    dataset: Dataset
    settings: Settings
    encoder: EmbeddingSource
    valid_hospitals: Hospitals
    failed: validation.FailedFiles
    training_record: leakage.TrainingRecord
    hospital_metadata: dict[str, JsonObject]
    target_labels: TargetLabels  # from --target-labels, and never from the data
    is_finished: bool  # an earlier command finished this run, and its summary has been printed


# ---- Before training -----------------------------------------------------------------------------


@contextmanager
def open_patch_run(
    args: argparse.Namespace, kind: str, defaults: Settings
) -> Iterator[PatchRunContext]:
    """Lock the output directory, validate all input, and load the encoder.

    `kind` is `da` or `dg`. Raises InputError for bad input, or if --out holds another run.
    """
    default_name = run_directory.format_directory_name(kind, args.source, args.target)
    label_tables = getattr(args, "target_labels", [])
    if label_tables:
        default_name += "_labelled"
    with lock_output_directory(args.out or Path("runs", default_name), "run") as output:
        output.check_no_untracked_files(*filenames.RUN_FILES, filenames.SOURCE_PREDICTIONS)
        dataset = load_dataset(args, ("patches", "features"), output)
        settings = resolve_settings(args, kind, defaults, dataset)
        validate_limits(dataset.hospitals, dataset.kind, len(dataset.classes))
        listed_targets = data.flatten_samples(dataset.hospitals, dataset.targets)
        target_labels = read_target_labels(
            label_tables, listed_targets, dataset.classes, dataset.kind
        )
        files = embedding_source.validate_files(dataset.hospitals, dataset.kind)
        reject_adapted_features(files, settings)
        source_samples = data.flatten_samples(files.hospitals, dataset.sources)
        validation.require_all_classes(source_samples, dataset.classes)
        record = leakage.build_training_record(source_samples, dataset.kind)
        hospital_metadata = describe_hospitals(dataset, files.hospitals, record)
        target_samples = data.flatten_samples(files.hospitals, dataset.targets)
        record |= leakage.record_target_labels(target_samples, target_labels, dataset.kind)

        reuses_tokens = settings.adapter == "lora"
        encoder = embedding_source.load_embedding_source(
            files,
            settings if reuses_tokens else embedding_source.disable_token_cache(settings),
            run_config.get_stored_precision(output, args.overwrite),
            prefer_fp32_on_cpu=settings.recipe == "paper",  # it is the reference result
        )

        config = build_run_config(kind, dataset, settings)
        config = embedding_source.record_embedding_source(config, encoder)
        config = replace(
            config,
            data=compute_fingerprint(files.hospitals),
            patch_microns=get_source_microns(files, dataset.sources),
            target_labels=hash_target_labels(target_labels, target_samples),
        )
        if settings.recipe == "robust" and settings.adapter != "none":
            config = replace(config, revision=run_config.ROBUST_REVISION)
        is_finished = run_directory.create_or_resume_run(
            output, config, args.overwrite, files.hospitals
        )
        if is_finished:
            print_summary(output.path, was_finished=True)
        yield PatchRunContext(
            output=output,
            dataset=dataset,
            settings=settings,
            encoder=encoder,
            valid_hospitals=files.hospitals,
            failed=embedding_source.get_failed_files(files),
            training_record=record,
            hospital_metadata=hospital_metadata,
            target_labels=target_labels,
            is_finished=is_finished,
        )


def resolve_settings(
    args: argparse.Namespace, kind: str, defaults: Settings, dataset: Dataset
) -> Settings:
    """The settings that the run will use. Raises InputError if they do not suit `dataset`."""
    settings = read_settings(args, defaults, dataset)
    embedding_source.validate_settings(settings, dataset.kind)
    if settings.recipe == "robust":
        settings = replace(settings, lam_schedule="constant")
        if kind == "dg":
            settings = replace(settings, lam=get_robust_dg_lam(args))
        elif dataset.kind == "patches":
            settings = apply_robust_da_defaults(settings, args)
    domain_count = len(dataset.hospitals if kind == "da" else dataset.sources)
    if settings.batch_size < 2 * domain_count and settings.adapter != "none":
        raise InputError(
            f"--batch-size is a total over {domain_count} hospitals, "
            f"so it must be at least {2 * domain_count}"
        )

    if dataset.kind == "features":
        if getattr(args, "adapter", None) == "lora":
            raise InputError(
                "feature files have no encoder to put LoRA in. Omit --adapter to train the head"
            )
        return settings if settings.adapter == "none" else replace(settings, adapter="head")
    microns = discovery.get_patch_microns(dataset.hospitals)
    source_samples = data.flatten_samples(dataset.hospitals, dataset.sources)
    if microns and any(sample.microns for sample in source_samples):
        return embedding_source.set_patch_microns(settings, microns)
    return settings


def validate_limits(hospitals: Hospitals, kind: str, class_count: int) -> None:
    """Raise InputError for too many classes or too wide features. It reads one feature file."""
    width = 0
    if kind == "features":
        for sample in data.flatten_samples(hospitals):
            with suppress(InputError):  # an unreadable file is reported later, with the others
                bag, _ = read_feature_file(sample.file)
                width = bag.shape[1]
                break
    try:
        validate_size(class_count, width)
    except ValueError as error:
        raise InputError(str(error)) from None


def reject_adapted_features(files: embedding_source.ValidatedFiles, settings: Settings) -> None:
    if isinstance(files, ValidatedFeatures) and files.info.adapter and settings.adapter != "none":
        raise InputError(
            "embed.py has already adapted these features, so they would be adapted twice. "
            "List the frozen features, or pass --adapter none"
        )


def get_source_microns(
    files: embedding_source.ValidatedFiles, sources: Sequence[str]
) -> float | None:
    """The side of the patches of the first source that states it."""
    microns = {} if isinstance(files, ValidatedFeatures) else files.microns
    return next((microns[name] for name in sources if name in microns), None)


def describe_hospitals(
    dataset: Dataset, hospitals: Hospitals, record: leakage.TrainingRecord
) -> dict[str, JsonObject]:
    metadata: dict[str, JsonObject] = {}
    for name in dataset.sources:
        metadata[name] = {"role": "source", "n": len(hospitals[name])}
    for name in dataset.targets:
        metadata[name] = leakage.compare_target(record, hospitals[name], dataset.kind)
    return metadata


def build_domains(
    run: PatchRunContext, labelled: Sequence[str], unlabelled: Sequence[str] = ()
) -> list[Domain]:
    """Print the plan, and embed the named hospitals with the frozen encoder."""
    classes = run.dataset.classes
    source_rows = [list_training_rows(run, name, labelled_only=True) for name in labelled]
    target_rows = [list_training_rows(run, name, labelled_only=False) for name in unlabelled]
    print(f"{run.encoder}; classes: {', '.join(classes)}")
    if run.settings.adapter != "none":
        domain_rows = source_rows + target_rows
        labels: list[Tensor | None] = [data.encode_labels(rows, classes) for rows in source_rows]
        labels += [None] * len(target_rows)
        sampler = create_sampler([len(rows) for rows in domain_rows], labels, run.settings)
        print_plan(run, sampler)
        if run.settings.adapter == "lora":
            # The token cache fills in order, so the patches that training will use go first.
            sampled = zip(domain_rows, sampler.list_sampled_indices())
            run.encoder.embed_rows([rows[index] for rows, indices in sampled for index in indices])
    sources = [build_domain(run.encoder, rows, classes) for rows in source_rows]
    targets = [build_domain(run.encoder, rows, classes=None) for rows in target_rows]
    return sources + targets


def list_training_rows(run: PatchRunContext, hospital: str, labelled_only: bool) -> list[Sample]:
    """Sorted by content. File order follows the labels, so it would leak a target's labels."""
    samples = sorted(run.valid_hospitals[hospital], key=lambda sample: sample.digest)
    if labelled_only:
        samples = [sample for sample in samples if sample.label]
    return run.encoder.list_rows(samples)


def print_plan(run: PatchRunContext, sampler: DomainBatchSampler) -> None:
    settings = run.settings
    parts = [
        f"adapter {settings.adapter}",
        f"recipe {settings.recipe}",
        f"{sampler.step_count} steps",
        f"{sampler.rows_per_domain} rows per step from each of {len(sampler.row_counts)} hospitals",
        describe_lambda(sampler.step_count, settings),
        f"LMMD backend {choose_backend(run.encoder.device)}",
    ]
    print(", ".join(parts), flush=True)


# ---- After training ------------------------------------------------------------------------------


def finish_patch_run(
    run: PatchRunContext,
    model: PatchClassifier,
    probe: nn.Linear,
    sources: Sequence[Domain],
    target: Domain | None = None,
    teacher: Teacher | None = None,
) -> None:
    """Save the model and the probe, and score both. Only here are a target's own labels read.

    `target` is the domain that was adapted to, and `teacher` the robust recipe's.
    """
    output, dataset = run.output, run.dataset
    output.write_tensors(filenames.ADAPTER, get_trainable_state_dict(model))
    output.write_tensors(filenames.PROBE, probe.state_dict())
    output.write_json(filenames.TRAINING_RECORD, run.training_record)
    if not output.is_tracked(filenames.LOG):  # nothing was trained
        output.write_text(filenames.LOG, "")
    if teacher:
        run.hospital_metadata[dataset.targets[0]] |= describe_decision(teacher)
    if target:
        pseudo_labels = teacher.pseudo_labels.p if teacher else None
        write_label_candidates(output, target, probe, pseudo_labels, run.target_labels)
    cross_validate_sources(run, sources)

    listed_names = dataset.targets or dataset.sources
    predictions = {
        name: predict_hospital(run, [model, probe], name, is_listed=name in listed_names)
        for name in run.valid_hospitals
    }
    results = report.Results(
        predictions=predictions,
        hospital_metadata=run.hospital_metadata,
        listed_samples=data.flatten_samples(dataset.hospitals, listed_names),
        valid_hospitals=run.valid_hospitals,
        failed=run.failed,
        training_record=run.training_record,
    )
    report.write_results(output, dataset, results)
    print_summary(output.path)


def cross_validate_sources(run: PatchRunContext, sources: Sequence[Domain]) -> None:
    """Write source_predictions.csv, and add its scores to each source's metadata."""
    dataset = run.dataset
    probabilities = cross_validate_probe(sources, len(dataset.classes))
    for name in dataset.sources:
        run.hospital_metadata[name]["cross_validated"] = None
    if probabilities is None:
        return
    predictions = []
    for name, source, p in zip(dataset.sources, sources, probabilities):
        samples_by_file = {sample.file: sample for sample in run.valid_hospitals[name]}
        samples = [samples_by_file[row.file] for row in source.list_files()]
        predictions.append(report.Predictions(samples, p))
        scores = report.score_hospital(predictions[-1], dataset.classes, dataset.kind)
        run.hospital_metadata[name]["cross_validated"] = scores
    listed = [s for s in data.flatten_samples(run.valid_hospitals, dataset.sources) if s.label]
    filename = filenames.SOURCE_PREDICTIONS
    report.write_predictions(run.output, listed, predictions, dataset.classes, filename)


def predict_hospital(
    run: PatchRunContext, models: Sequence[nn.Module], hospital: str, is_listed: bool
) -> report.Predictions:
    """A hospital that predictions.csv does not list is scored on a sample of its rows."""
    samples = run.valid_hospitals[hospital]
    if is_listed:
        logits = run.encoder.predict_samples(models, samples)
    elif isinstance(run.encoder, PrecomputedFeatures):
        logits = run.encoder.predict_samples(models, samples, sampled_only=True)
    else:
        labelled_first = sorted(samples, key=lambda sample: (not sample.label, sample.digest))
        samples = labelled_first[:SCORED_SOURCE_PATCHES]
        logits = run.encoder.predict_samples(models, samples)
    return report.Predictions(samples, *map(compute_probabilities, logits))
