"""Writes the figures of a study or of one run, as PNG files in its subdirectory `figures`."""

import argparse
import csv
import json
from collections.abc import Sequence
from statistics import mean

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor, nn

import data
from data import Hospitals, Sample
from encoders.embedding_source import validate_files
from inputs import leakage
from inputs.discovery import find_hospitals
from paper import invariance, plots
from paper.records import Rows, compute_gain, group_by, read_rows
from runtime.study_options import ADAPTATION_METHODS, ROBUSTNESS_NEIGHBOURS
from storage import filenames
from storage.files import read_tensors
from storage.output_directory import OutputDirectory, escape_formula, lock_output_directory
from storage.run_config import read_config
from training.saved_run import ALL_RUN_KINDS, SavedRun, open_saved_run

MAX_PLOTTED_SAMPLES = 500  # of each hospital, in a run's figures
DPI = 110


def write_figures(args: argparse.Namespace) -> None:
    """Run figures.py."""
    is_study = read_config(args.directory).kind == "study"
    with lock_output_directory(args.directory, "study" if is_study else "run") as output:
        if is_study:
            draw_study_figures(output)
        else:
            draw_run_figures(open_saved_run(args.directory, args, ALL_RUN_KINDS), output, args.data)
    print(f"Figures are in {args.directory / 'figures'}")


def save_figure(figure: Figure, output: OutputDirectory, stem: str) -> None:
    with output.write_file(f"figures/{stem}.png") as partial_path:
        figure.savefig(partial_path, format="png", dpi=DPI)


# ---- A study -------------------------------------------------------------------------------------


def draw_study_figures(output: OutputDirectory) -> None:
    by_protocol = group_by(read_rows(output.path), "protocol")
    first_class = read_config(output.path).classes[0]
    for protocol in ("da", "dg"):
        trained_rows = [row for row in by_protocol.get(protocol, []) if row["log"]]
        if trained_rows:
            first_seed_rows = next(iter(group_by(trained_rows, "seed").values()))
            by_method = group_by(first_seed_rows, "method")
            logs = {method: [row["log"] for row in rows] for method, rows in by_method.items()}
            save_figure(plots.plot_curves(logs, first_class), output, f"{protocol}_curves")

    for protocol in ("da", "slide"):
        for method, rows in group_by(by_protocol.get(protocol, []), "method").items():
            if method not in ADAPTATION_METHODS:
                continue
            gains = {pair: compute_gain(seeds) for pair, seeds in group_by(rows, "pair").items()}
            figure = plots.plot_gain_matrix(gains, f"{method}: gain over frozen")
            save_figure(figure, output, f"{protocol}_{method}_gains")
            if protocol == "da":
                draw_study_robustness(output, method, rows)


def draw_study_robustness(output: OutputDirectory, method: str, rows: Rows) -> None:
    rows = sorted(rows, key=lambda row: (row["pair"], row["seed"]))
    frozen_index = rows[0]["robustness"]["frozen"]["index"]
    if frozen_index is not None:
        indices = {"frozen": frozen_index}
        for pair, seeds in group_by(rows, "pair").items():
            values = [row["robustness"]["adapted"]["index"] or 0 for row in seeds]
            indices[" to ".join(pair)] = mean(values)
        save_figure(plots.plot_robustness(indices), output, f"{method}_robustness")

    stored = next(
        (row["robustness"]["drawn"] for row in rows if "drawn" in row["robustness"]), None
    )
    if stored and (output.path / stored["file"]).exists():
        embeddings = read_tensors(output.path / stored["file"])
        classes = dict.fromkeys(embeddings, stored["class"])
        save_figure(
            plots.plot_tsne(embeddings, stored["hospital"], classes), output, f"{method}_tsne"
        )


# ---- A run ---------------------------------------------------------------------------------------


def draw_run_figures(run: SavedRun, output: OutputDirectory, location: str | None) -> None:
    """`location` is where the run's data now is, if it has moved."""
    draw_run_curves(run, output)
    draw_run_roc(run, output)
    if run.config.kind == "slide":
        return
    kind = "features" if run.uses_feature_files else "patches"
    files = validate_files(sample_run_data(run, kind, location), kind, run.config.features)
    samples = data.flatten_samples(files.hospitals)
    unscored_files = leakage.find_unscored_files(run.training_record, samples, kind)
    samples = leakage.remove_labels(samples, unscored_files)
    encoder = run.load_encoder(files)
    model = run.load_patch_model(encoder)
    frozen_z, adapted_z = encoder.predict_samples([nn.Identity(), model.f], samples)
    embeddings = {"frozen": frozen_z, "adapted": adapted_z}

    probe = run.load_probe(encoder)
    adapted_logits = model.g(adapted_z)
    frozen_logits = probe(frozen_z) if probe else adapted_logits
    display_names = data.get_display_names(run.config.classes)
    labels = [display_names.get(data.normalise_name(sample.label), "") for sample in samples]
    classes = {
        "frozen": fill_missing_labels(labels, frozen_logits, run.config.classes),
        "adapted": fill_missing_labels(labels, adapted_logits, run.config.classes),
    }
    hospitals = [sample.hospital for sample in samples]
    save_figure(plots.plot_tsne(embeddings, hospitals, classes), output, "tsne")

    labelled = [index for index, label in enumerate(labels) if label]
    labelled_embeddings = {name: z[labelled] for name, z in embeddings.items()}
    draw_run_robustness(output, labelled_embeddings, [samples[index] for index in labelled])


def draw_run_curves(run: SavedRun, output: OutputDirectory) -> None:
    output.check_no_untracked_files(filenames.LOG)
    log = [json.loads(line) for line in (run.directory / filenames.LOG).read_bytes().splitlines()]
    if not log:  # nothing was trained
        return
    config = run.config
    title = f"{' + '.join(config.sources)}, {config.settings.recipe} recipe"
    logs = {"ABMIL" if config.kind == "slide" else title: [log]}
    save_figure(plots.plot_curves(logs, config.classes[0]), output, "curves")


def draw_run_roc(run: SavedRun, output: OutputDirectory) -> None:
    """From predictions.csv, for each hospital that has labels of two classes."""
    if not output.is_tracked(filenames.PREDICTIONS):
        print(f"No ROC curves: {filenames.PREDICTIONS} is missing, or has been edited")
        return
    with (run.directory / filenames.PREDICTIONS).open(encoding="utf-8", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["label"] and row["prediction"]]
    classes = run.config.classes
    indices = {escape_formula(name): index for index, name in enumerate(classes)}
    hospitals = {}
    for name, hospital_rows in group_by(rows, "hospital").items():
        y = np.array([indices[row["label"]] for row in hospital_rows])
        if len(set(y)) > 1:
            title = name if run.config.targets else f"{name} (trained on)"
            hospitals[title] = y, read_probabilities(hospital_rows, run)
    if hospitals:
        save_figure(plots.plot_roc(hospitals, classes), output, "roc")


def read_probabilities(rows: Rows, run: SavedRun) -> dict[str, np.ndarray]:
    """Each model's probabilities (n, C), if `rows` of predictions.csv have its columns."""
    prefixes = {"frozen": "frozen_p_", "adapted": "p_"}
    if run.config.kind == "slide" and not run.config.adapted:
        prefixes = {"frozen": "p_"}
    probabilities = {}
    for model, prefix in prefixes.items():
        columns = [prefix + name for name in run.config.classes]
        if columns[0] in rows[0]:
            probabilities[model] = np.array([[row[c] for c in columns] for row in rows], float)
    return probabilities


def sample_run_data(run: SavedRun, kind: str, location: str | None) -> Hospitals:
    """Up to MAX_PLOTTED_SAMPLES random samples of each of the run's hospitals."""
    config = run.config
    location = location or config.location
    names = config.sources + config.targets if location else config.folders
    unlabelled_names = names[len(config.sources) :] if config.unlabelled else []
    hospitals, _ = find_hospitals(location, names, (kind,), unlabelled_names)
    rng = np.random.default_rng(0)
    return {
        name: [samples[index] for index in rng.permutation(len(samples))[:MAX_PLOTTED_SAMPLES]]
        for name, samples in hospitals.items()
    }


def fill_missing_labels(labels: list[str], logits: Tensor, classes: Sequence[str]) -> list[str]:
    predictions = [classes[index] for index in logits.argmax(1).tolist()]
    return [label or name + plots.PREDICTED_SUFFIX for label, name in zip(labels, predictions)]


def draw_run_robustness(
    output: OutputDirectory, embeddings: dict[str, Tensor], samples: Sequence[Sample]
) -> None:
    """Nothing is drawn unless two hospitals have labels."""
    hospitals = list({sample.hospital for sample in samples})
    indices = {
        name: invariance.measure_invariance(z, samples, hospitals, ROBUSTNESS_NEIGHBOURS)["index"]
        for name, z in embeddings.items()
    }
    if None not in indices.values():
        save_figure(plots.plot_robustness(indices), output, "robustness")
