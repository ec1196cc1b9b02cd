"""The default recipe against the frozen probe, at several prevalences and with its parts removed.

    python -m bench.recipe runs/recipe runs/titan_lung/slides.csv             # feature files
    python -m bench.recipe runs/recipe colon/patches.csv --model dino-s --img-size 112

It trains the projection head on every ordered pair of hospitals, with all of their cases, as
train_da.py does. A target that lacks a class is scored on itself, and any other on its whole
hospital. Each data set's results are stored in the output directory, and the tables cover all that
are stored there.
"""

import argparse
import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import permutations
from pathlib import Path
from statistics import mean
from unittest import mock

import torch
from torch import Tensor, nn

import data
from bench.timing import print_header, print_row
from data import Hospitals, Sample
from encoders.embedding_source import EmbeddingSource, load_embedding_source, validate_files
from inputs.discovery import find_hospitals
from paper import protocols
from runtime.config import Settings
from storage.files import JsonObject, read_json
from training.domains import Domain, build_domain
from training.metrics import compute_metrics
from training.model import compute_probabilities, fit_source_probe
from training.robust_recipe import adapt_model

# The keys of a stored record's `methods`
FROZEN = "frozen"
RECIPE = "The whole recipe"
Z_SCORES = "Per-hospital z-scores"
PSEUDO_LABELS = "The pseudo-labels alone"
WITHOUT_LMMD = "The recipe without LMMD"

# The values of a stored record's `target`
NATURAL = "natural"
INCOMPLETE_TARGETS = ("one class", "one absent")
TARGETS = (*INCOMPLETE_TARGETS, "98/2", "90/10", "70/30", NATURAL)

REGRESSION_THRESHOLDS = (-3, -10)  # in points of balanced accuracy
ROUNDING_TOLERANCE = 1e-9

Records = Sequence[JsonObject]


# ---- Training and scoring ------------------------------------------------------------------------


def run_datasets(
    args: argparse.Namespace, benchmark_type: type["PairBenchmark"]
) -> dict[str, Records]:
    """Run the tables that have no stored records, and return all that are stored, by data set."""
    settings = Settings(adapter="head", device="cpu", precision="fp32").apply_args(args)
    args.output_directory.mkdir(parents=True, exist_ok=True)
    for table in args.tables:
        path = args.output_directory / f"{table.absolute().parent.name}.json"
        if not path.exists():
            path.write_text(json.dumps(run_dataset(table, settings, benchmark_type)))
    return {path.stem: read_json(path) for path in sorted(args.output_directory.glob("*.json"))}


def run_dataset(
    table: Path, settings: Settings, benchmark_type: type["PairBenchmark"]
) -> list[JsonObject]:
    """Return the records of every ordered pair of the hospitals in `table`."""
    hospitals, kind = find_hospitals(table, None, ("patches", "features"))
    classes = data.find_classes(hospitals)
    files = validate_files(hospitals, kind)
    encoder = load_embedding_source(files, settings)
    benchmark = benchmark_type(files.hospitals, classes, encoder, settings)
    pairs = permutations(files.hospitals, 2)
    return [record for source, target in pairs for record in benchmark.run_pair(source, target)]


class PairBenchmark:
    """Trains and scores on pairs of `hospitals`."""

    def __init__(
        self,
        hospitals: Hospitals,
        classes: Sequence[str],
        encoder: EmbeddingSource,
        settings: Settings,
    ) -> None:
        self.hospitals = hospitals
        self.classes = classes
        self.encoder = encoder
        self.settings = settings

    def run_pair(self, source_name: str, target_name: str) -> Iterator[JsonObject]:
        """Yield one record for each target: whether it was adapted to, and each method's scores."""
        source_rows = self.encoder.list_rows(self.hospitals[source_name])
        source = build_domain(self.encoder, source_rows, self.classes)
        probe = fit_source_probe([source], len(self.classes))
        for kind, samples in self._iterate_targets(self.hospitals[target_name]):
            target = build_domain(self.encoder, self.encoder.list_rows(samples), classes=None)
            test_samples = samples if kind in INCOMPLETE_TARGETS else self.hospitals[target_name]
            model, _, teacher = adapt_model(self.encoder, [source], target, probe, self.settings)
            logits = {
                FROZEN: self._predict_samples(probe, test_samples),
                RECIPE: self._predict_samples(model, test_samples),
                Z_SCORES: self._predict_z_scored(source, target, test_samples),
            }
            if kind == NATURAL:
                # The rows of a feature file are consecutive.
                teacher_logits = teacher.logits.unflatten(0, (len(samples), -1)).mean(1)
                logits[PSEUDO_LABELS] = teacher_logits if teacher.is_reliable else logits[FROZEN]
                with mock.patch("robust.loops.scale_invariant_lmmd", return_value=torch.zeros(())):
                    model, _, _ = adapt_model(self.encoder, [source], target, probe, self.settings)
                logits[WITHOUT_LMMD] = self._predict_samples(model, test_samples)

            y = data.encode_labels(test_samples, self.classes)
            scores = {
                name: compute_metrics(y, compute_probabilities(logits[name])) for name in logits
            }
            yield {"target": kind, "adapted": teacher.is_reliable, "methods": scores}

    def _iterate_targets(self, samples: list[Sample]) -> Iterator[tuple[str, list[Sample]]]:
        """Yield a hospital's samples, then subsets with other proportions, named as in TARGETS."""
        yield NATURAL, samples
        class_count = len(self.classes)
        seed = self.settings.seed
        for ratio in protocols.list_shift_ratios(class_count):
            for rare_class in self.classes:
                subset = protocols.draw_samples(samples, len(samples), seed, rare_class, ratio)
                yield protocols.describe_ratio(ratio, class_count), subset

    def _predict_samples(self, model: nn.Module, samples: Sequence[Sample]) -> Tensor:
        (outputs,) = self.encoder.predict_samples([model], samples)
        return outputs

    def _predict_z_scored(
        self, source: Domain, target: Domain, samples: Sequence[Sample]
    ) -> Tensor:
        """The logits of a probe that is fitted after standardising each hospital's columns."""
        standardised_source = source._replace(z=standardise_columns(source.z, source.z))
        probe = fit_source_probe([standardised_source], len(self.classes))
        z = self._predict_samples(nn.Identity(), samples)
        return probe(standardise_columns(z, target.z))


def standardise_columns(z: Tensor, reference: Tensor) -> Tensor:
    """Shift and scale z (n, d) as would give each column of `reference` mean 0 and variance 1."""
    return (z - reference.mean(0)) / reference.std(0).clamp_min(1e-6)


# ---- Tables --------------------------------------------------------------------------------------


def select_records(records: Records, target_kind: str) -> Records:
    """Return the records of one value of TARGETS."""
    return [record for record in records if record["target"] == target_kind]


def list_scores(records: Records, method: str, metric: str) -> list[float]:
    """Return each record's score: in points, or for log loss in nats."""
    unit = 1 if metric == "log_loss" else 100
    return [unit * record["methods"][method][metric] for record in records]


def list_gains(records: Records, method: str, metric: str = "balanced_accuracy") -> list[float]:
    """Return each record's score, minus that of the frozen probe."""
    scores = list_scores(records, method, metric)
    frozen_scores = list_scores(records, FROZEN, metric)
    return [score - frozen_score for score, frozen_score in zip(scores, frozen_scores)]


def print_prevalence_table(results: Mapping[str, Records]) -> None:
    """Print the gains in balanced accuracy, for each data set and each kind of target."""
    regression_titles = [f"Below {threshold}" for threshold in REGRESSION_THRESHOLDS]
    titles = ["Data", "Target", "Runs", "Adapted"]
    titles += ["Recipe's gain", *regression_titles, "Z-scores' gain", *regression_titles]
    print_header(*titles)
    for name, all_records in results.items():
        for kind in TARGETS:
            records = select_records(all_records, kind)
            if records:
                adapted_count = sum(record["adapted"] for record in records)
                cells = [*summarise_gains(records, RECIPE), *summarise_gains(records, Z_SCORES)]
                print_row(name, kind, len(records), adapted_count, *cells)


def summarise_gains(records: Records, method: str) -> list[str]:
    """Return the mean gain, and the number of gains below each of REGRESSION_THRESHOLDS."""
    gains = list_gains(records, method)
    cells = [f"{mean(gains):+.2f}"]
    for threshold in REGRESSION_THRESHOLDS:
        cells.append(str(sum(gain < threshold - ROUNDING_TOLERANCE for gain in gains)))
    return cells


def print_ablation_table(results: Mapping[str, Records]) -> None:
    """Print the frozen probe's scores and each method's gains, at natural class proportions."""
    print_header("Data", "Method, at natural proportions", "Balanced accuracy", "AUROC", "Log loss")
    for name, all_records in results.items():
        records = select_records(all_records, NATURAL)
        for method in records[0]["methods"]:
            print_row(name, method, *summarise_metrics(records, method))


def summarise_metrics(records: Records, method: str) -> list[str]:
    """Return the mean scores of the frozen probe, or the mean gains of any other `method`."""
    metrics = ("balanced_accuracy", "auroc", "log_loss")
    if method == FROZEN:
        accuracy, auroc, log_loss = (mean(list_scores(records, method, key)) for key in metrics)
        return [f"{accuracy:.1f}", f"{auroc:.1f}", f"{log_loss:.3f}"]
    accuracy, auroc, log_loss = (mean(list_gains(records, method, key)) for key in metrics)
    return [f"{accuracy:+.2f}", f"{auroc:+.2f}", f"{log_loss:+.3f}"]


def parse_args(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("tables", type=Path, nargs="*", help="each is named by its directory")
    parser.add_argument("--model", default="dino-s")
    parser.add_argument("--img-size", type=int)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def main() -> None:
    results = run_datasets(parse_args(__doc__), PairBenchmark)
    print_prevalence_table(results)
    print_ablation_table(results)


if __name__ == "__main__":
    main()
