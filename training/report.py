"""Scores predictions, and writes predictions.csv and metrics.json."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import data
from data import Hospitals, Sample
from inputs import leakage
from inputs.dataset import Dataset
from inputs.validation import FailedFiles
from storage import filenames
from storage.files import JsonObject
from storage.fingerprint import fingerprint_intact_files
from storage.output_directory import OutputDirectory
from training import metrics


class Predictions(NamedTuple):
    """For one hospital."""

    samples: Sequence[Sample]
    p: Tensor  # probabilities, (n, C)
    frozen_p: Tensor | None = None  # the frozen model's


class Results(NamedTuple):
    predictions: dict[str, Predictions]  # by hospital
    hospital_metadata: dict[str, JsonObject]  # its role, and what else metrics.json says of it
    listed_samples: Sequence[Sample]  # the rows of predictions.csv, with any that were excluded
    valid_hospitals: Hospitals  # every sample that the command used
    failed: FailedFiles
    training_record: leakage.TrainingRecord
    corrupt_patch_counts: dict[str, int] | None = None  # by slide file


def write_results(output: OutputDirectory, dataset: Dataset, results: Results) -> None:
    """Write predictions.csv, and last metrics.json, which marks the output as finished."""
    results = remove_trained_labels(results, dataset.kind)
    predictions = list(results.predictions.values())
    write_predictions(output, results.listed_samples, predictions, dataset.classes)
    scores = {
        name: score_hospital(each, dataset.classes, dataset.kind) | results.hospital_metadata[name]
        for name, each in results.predictions.items()
    }
    content: JsonObject = {
        "classes": dataset.classes,
        "simulated": dataset.is_simulated,
        "hospitals": scores,
    }
    if results.corrupt_patch_counts is not None:
        content["damaged_patches"] = results.corrupt_patch_counts
    content["failed"] = results.failed
    corrupt_files = results.corrupt_patch_counts or {}
    if results.failed or corrupt_files:  # to validate a retry
        content["used"] = fingerprint_intact_files(results.valid_hospitals, (), corrupt_files)
    output.write_json(filenames.METRICS, content)
    output.remove_files(filenames.CHECKPOINTS)


def remove_trained_labels(results: Results, kind: str) -> Results:
    """`results` without the labels of the cases in --target-labels, so that nothing scores them."""
    predictions = {}
    metadata = dict(results.hospital_metadata)
    listed_samples = results.listed_samples
    for name, (samples, p, frozen_p) in results.predictions.items():
        files = leakage.find_unscored_files(results.training_record, samples, kind)
        predictions[name] = Predictions(leakage.remove_labels(samples, files), p, frozen_p)
        if files:
            metadata[name] = metadata[name] | {"unscored": len(files)}
            listed_samples = leakage.remove_labels(listed_samples, files)
    return results._replace(
        predictions=predictions, hospital_metadata=metadata, listed_samples=listed_samples
    )


def score_hospital(predictions: Predictions, classes: Sequence[str], kind: str) -> JsonObject:
    samples, p, frozen_p = predictions
    y = data.encode_labels(samples, classes)
    scores = metrics.compute_metrics(y, p, frozen_p)
    labelled_samples = [sample for sample in samples if sample.label]
    if not labelled_samples:
        return scores

    is_labelled = y >= 0
    y, p = y[is_labelled], p[is_labelled]
    frozen_p = None if frozen_p is None else frozen_p[is_labelled]
    groups = data.factorize_names(sample.group for sample in labelled_samples)
    scores["interval_over"] = describe_groups(labelled_samples, kind)
    scores |= metrics.bootstrap_intervals(y, p, frozen_p, groups)
    if all(sample.patient for sample in labelled_samples):
        scores |= score_patients(y, p, frozen_p, groups)
    return scores


def describe_groups(samples: Sequence[Sample], kind: str) -> str:
    """The unit that `Sample.group` stands for."""
    if any(sample.patient for sample in samples):
        return "patients"
    return "slides" if kind != "patches" or any(sample.slide for sample in samples) else "patches"


def score_patients(y: Tensor, p: Tensor, frozen_p: Tensor | None, patients: Tensor) -> JsonObject:
    """`by_patient`, from each patient's mean probabilities. Empty if a patient has two labels."""
    patient_y = y.new_zeros(int(patients.max()) + 1).scatter_(0, patients, y)
    if not torch.equal(patient_y[patients], y):
        return {}

    def average_patients(x: Tensor) -> Tensor:
        sums = x.new_zeros(len(patient_y), x.shape[1]).index_add_(0, patients, x)
        return sums / patients.bincount()[:, None]

    frozen_p = None if frozen_p is None else average_patients(frozen_p)
    return {"by_patient": metrics.compute_metrics(patient_y, average_patients(p), frozen_p)}


def write_predictions(
    output: OutputDirectory,
    listed_samples: Sequence[Sample],
    predictions: Sequence[Predictions],
    classes: Sequence[str],
    filename: str = filenames.PREDICTIONS,
) -> None:
    """One row for each of `listed_samples`. A sample that was excluded has no prediction."""
    columns = ["path", "hospital", "label", "prediction", *(f"p_{name}" for name in classes)]
    has_frozen = predictions[0].frozen_p is not None
    if has_frozen:
        columns.append("frozen_prediction")
    columns += [c for c in ("slide", "patient") if any(getattr(s, c) for s in listed_samples)]
    if has_frozen:
        columns += [f"frozen_p_{name}" for name in classes]

    cells_by_file: dict[str, dict[str, str]] = defaultdict(dict)
    for samples, p, frozen_p in predictions:
        models = {"": p} if frozen_p is None else {"": p, "frozen_": frozen_p}
        for prefix, probabilities in models.items():
            for sample, row in zip(samples, probabilities.tolist()):
                cells_by_file[sample.file] |= format_prediction(row, classes, prefix)

    rows = [columns]
    for sample, label in zip(listed_samples, data.encode_labels(listed_samples, classes).tolist()):
        cells = sample._asdict() | cells_by_file[sample.file]
        cells["label"] = classes[label] if label >= 0 else ""
        rows.append([cells.get(column, "") for column in columns])
    output.write_csv(filename, rows)


def format_prediction(p: list[float], classes: Sequence[str], prefix: str) -> dict[str, str]:
    """One model's cells for one sample, by column."""
    cells = {f"{prefix}p_{name}": f"{probability:.8g}" for name, probability in zip(classes, p)}
    return cells | {f"{prefix}prediction": classes[p.index(max(p))]}
