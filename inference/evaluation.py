"""Applies a saved run to new hospitals, and scores it beside the frozen model."""

import argparse
from pathlib import Path

from torch import nn

import data
from data import Hospitals, InputError
from encoders.embedding_source import EmbeddingSource, get_failed_files, validate_files
from inputs import discovery, leakage
from inputs.dataset import Dataset, load_dataset
from inputs.validation import ValidatedImages, reject_different_sizes
from runtime import distributed
from storage import filenames, run_directory
from storage.files import JsonObject, read_json
from storage.output_directory import OVERWRITE_HINT, OutputDirectory, lock_output_directory
from training import report
from training.model import compute_probabilities
from training.saved_run import ALL_RUN_KINDS, SavedRun, open_saved_run
from training.summary import print_summary


def evaluate_run(args: argparse.Namespace) -> None:
    """Run eval.py. Raises InputError for bad input, or if --out holds other results."""
    run = open_saved_run(args.run, args, ALL_RUN_KINDS)
    directory = args.out or args.run / run_directory.format_directory_name("eval", args.target)
    with lock_output_directory(directory, "eval") as output:
        output.check_no_untracked_files(filenames.PREDICTIONS, filenames.METRICS)
        check_results_are_replaceable(output, args)
        dataset = load_dataset(
            args, list_input_kinds(run), output, run.config.classes, allow_demo=run.config.simulated
        )
        microns = discovery.get_patch_microns(dataset.hospitals)
        if microns and run.patch_microns not in (None, microns):
            raise InputError(
                f"these patches are {microns:g} microns, "
                f"but {args.run} was trained on {run.patch_microns:g}"
            )
        if run.config.kind == "slide" or dataset.kind == "slides":
            results = evaluate_slides(run, dataset, output, args)
        else:
            results = evaluate_patches(run, dataset, output, args)
        if results:
            report.write_results(output, dataset, results)
            print_summary(output.path)


def list_input_kinds(run: SavedRun) -> tuple[str, ...]:
    if run.uses_feature_files:
        return ("features",)
    return ("slides",) if run.config.kind == "slide" else ("patches", "slides")


def check_results_are_replaceable(
    output: OutputDirectory, args: argparse.Namespace, valid_hospitals: Hospitals | None = None
) -> None:
    """Earlier results are replaced only with --overwrite, or to retry the files that they lack.

    Call it before validation, to fail early, and again with the `valid_hospitals`.
    """
    if args.overwrite or not output.is_tracked(filenames.METRICS):
        return
    path = output.path / filenames.METRICS
    can_retry = "used" in read_json(path) and output.is_derived_from(args.run)
    if can_retry and valid_hospitals is not None:
        can_retry = run_directory.can_retry_failed_files(output, valid_hospitals)
    if not can_retry:
        raise InputError(f"{path} exists. {OVERWRITE_HINT}")


def describe_hospitals(
    run: SavedRun, hospitals: Hospitals, kind: str, match_name: bool
) -> dict[str, JsonObject]:
    return {
        name: leakage.compare_with_training_data(run.training_record, samples, kind, match_name)
        for name, samples in hospitals.items()
    }


def start_evaluation(
    encoder: EmbeddingSource, output: OutputDirectory, run_directory: Path
) -> None:
    """Delete earlier results, so that they never stand beside new ones."""
    if distributed.get_rank() == 0:
        print(encoder, flush=True)
        output.clear_results(source_run=run_directory)


def evaluate_patches(
    run: SavedRun, dataset: Dataset, output: OutputDirectory, args: argparse.Namespace
) -> report.Results:
    """A patch-level run, on patches or feature files."""
    files = validate_files(dataset.hospitals, dataset.kind, run.config.features)
    if isinstance(files, ValidatedImages) and run.config.patch_microns:
        reject_different_sizes(files.microns | {"the run's sources": run.config.patch_microns})
    metadata = describe_hospitals(run, files.hospitals, dataset.kind, match_name=bool(args.data))
    check_results_are_replaceable(output, args, files.hospitals)
    encoder = run.load_encoder(files)
    models: list[nn.Module] = [run.load_patch_model(encoder)]
    probe = run.load_probe(encoder)
    if probe:
        models.append(probe)
    start_evaluation(encoder, output, args.run)

    predictions = {}
    for name, samples in files.hospitals.items():
        logits = encoder.predict_samples(models, samples)
        predictions[name] = report.Predictions(samples, *map(compute_probabilities, logits))
    listed_samples = data.flatten_samples(dataset.hospitals)
    failed = get_failed_files(files)
    return report.Results(
        predictions, metadata, listed_samples, files.hospitals, failed, run.training_record
    )


def evaluate_slides(
    run: SavedRun, dataset: Dataset, output: OutputDirectory, args: argparse.Namespace
) -> report.Results | None:
    """A run of ABMIL, or maps from a patch-level run. Only rank 0 gets the results."""
    # Imported here, so that patches need no slide library.
    from slides import inference
    from slides.dataset import validate_slides

    has_abmil = run.config.kind == "slide"
    slides = validate_slides(dataset.hospitals, dataset.kind, run.config.features)
    if not has_abmil:
        output.check_no_untracked_files(*inference.list_map_patterns(slides))
    metadata = describe_hospitals(run, slides.listed, dataset.kind, match_name=bool(args.data))
    check_results_are_replaceable(output, args, slides.hospitals)
    encoder = run.load_encoder(slides.features)
    start_evaluation(encoder, output, args.run)

    predict = inference.predict_with_abmil if has_abmil else inference.predict_with_maps
    predictions = predict(run, encoder, slides, args.features or output.path / "features", output)
    if predictions is None:
        return None
    return report.Results(
        predictions=predictions.by_hospital,
        hospital_metadata=metadata,
        listed_samples=data.flatten_samples(slides.listed),
        valid_hospitals=slides.hospitals,
        failed=slides.failed,
        training_record=run.training_record,
        corrupt_patch_counts=predictions.corrupt_patch_counts,
    )
