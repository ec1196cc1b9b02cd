"""Prints a metrics.json."""

from collections.abc import Sequence
from pathlib import Path

from inputs.leakage import describe_overlap
from runtime.command import FilesExcludedError
from storage import filenames
from storage.files import JsonObject, read_json
from training.metrics import MIN_GROUP_COUNT, SCORE_TITLES

MAX_OVERLAP = 0.1  # above this, the pseudo-labels' proportions may be far from the true ones


def print_summary(directory: Path, was_finished: bool = False) -> None:
    """Raises FilesExcludedError afterwards if the results lack some input files."""
    metrics = read_json(directory / filenames.METRICS)
    if metrics.get("simulated"):
        print("The data is simulated: these scores say nothing about real tissue.")
    for name, scores in metrics["hospitals"].items():
        print(f"\n{name} ({describe_hospital(scores)})")
        if "confusion" in scores:
            print_scores(scores)
        if "cross_validated" in scores:
            print_cross_validation(scores["cross_validated"])
        if scores["role"] == "target":
            print_intervals(scores)
            print_patient_scores(scores)
            print_target_details(scores, metrics["classes"])
    for path, count in metrics.get("damaged_patches", {}).items():
        print(f"\n{path}: {count} corrupt patches were excluded")
    for path, reason in metrics.get("failed", {}).items():
        print(f"\nFAILED {path}: {reason}")
    status = "This run had already finished, in" if was_finished else "Saved in"
    print(f"\n{status} {directory}")
    if metrics.get("failed"):
        raise FilesExcludedError


def describe_hospital(scores: JsonObject) -> str:
    role = "source, trained on" if scores["role"] == "source" else "target"
    description = f"{role}; n = {scores['n']}"
    if 0 < scores.get("labelled", 0) < scores["n"]:
        description += f", of which {scores['labelled']} are scored"
    if "unscored" in scores:
        description += f"; {scores['unscored']} are not scored, as cases of --target-labels"
    return description + describe_overlap(scores)


def print_scores(scores: JsonObject) -> None:
    columns = [scores]
    if "frozen" in scores:
        columns.insert(0, scores["frozen"])
        print(f"  {'':18}{'frozen':>9}{'adapted':>9}")
    for key, title in SCORE_TITLES.items():
        cells = ["-" if column[key] is None else f"{100 * column[key]:.1f}" for column in columns]
        print(f"  {title:18}" + "".join(f"{cell:>9}" for cell in cells))


def print_cross_validation(scores: JsonObject | None) -> None:
    if scores is None:
        print("  no cross-validation: a class has too few patients or slides")
        return
    print(f"  the frozen probe, cross-validated over {scores['interval_over']}")
    print_scores(scores)


def print_patient_scores(scores: JsonObject) -> None:
    by_patient = scores.get("by_patient")
    if by_patient and by_patient["n"] < scores["labelled"]:  # otherwise they are the same scores
        print(f"  by patient (n = {by_patient['n']})")
        print_scores(by_patient)


def print_intervals(scores: JsonObject) -> None:
    if "interval_over" not in scores:
        return
    unit = scores["interval_over"]
    if "interval" not in scores:
        print(f"  no interval: too few {unit} (each class needs {MIN_GROUP_COUNT})")
        return
    low, high = (100 * bound for bound in scores["interval"])
    print(f"  95% interval, by a bootstrap over {unit}: balanced accuracy {low:.1f} to {high:.1f}")
    if "gain_interval" in scores:
        gain = 100 * (scores["balanced_accuracy"] - scores["frozen"]["balanced_accuracy"])
        low, high = (100 * bound for bound in scores["gain_interval"])
        print(f"  gain over frozen: {gain:+.1f} points ({low:+.1f} to {high:+.1f})")


def print_target_details(scores: JsonObject, classes: Sequence[str]) -> None:
    def format_proportions(key: str) -> str:
        return ", ".join(f"{name} {value:.0%}" for name, value in zip(classes, scores[key]))

    if "confusion" in scores:
        print("  confusion (rows are true classes)")
        name_width = max(16, *(len(name) for name in classes))
        for name, counts in zip(classes, scores["confusion"]):
            print(f"    {name:{name_width}}" + "".join(f"{count:9}" for count in counts))
    print(f"  predicted proportions: {format_proportions('predicted_shares')}")
    if scores.get("trust"):
        line = f"  proportions of the pseudo-labels: {format_proportions('estimated_shares')}"
        if scores["overlap"] > MAX_OVERLAP:
            line += " (imprecise, since the classes overlap)"
        print(line)
    if "changed" in scores:
        print(f"  adaptation changed {scores['changed']} of {scores['n']} predictions")
    if "decision" in scores:
        print(f"  {scores['decision']}")
