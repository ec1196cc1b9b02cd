"""The gain from a few target labels, beside the frozen probe given the same labels.

    python -m bench.labels runs/labels runs/titan_lung/slides.csv             # feature files
    python -m bench.labels runs/labels colon/patches.csv --model dino-s --img-size 112

It trains the projection head on every ordered pair whose target has at least 45 cases. The labelled
cases are chosen as label_candidates.csv chooses them. Every method is scored on the other patients'
cases, if those have every class. Each data set's results are stored in the output directory, and
the table and labels.png cover all that are stored there.
"""

from collections.abc import Iterator, Mapping
from statistics import mean

import torch
from matplotlib.figure import Figure
from torch import Tensor

import data
from bench.recipe import PairBenchmark, Records, parse_args, run_datasets
from bench.timing import print_header, print_row
from paper.plots import COLOURS
from paper.records import group_by
from storage.files import JsonObject
from training.cross_validation import cross_validate_probe
from training.domains import build_domain
from training.label_candidates import choose_candidates
from training.metrics import compute_metrics
from training.model import fit_source_probe
from training.robust_recipe import adapt_model

LABEL_COUNTS = (0, 5, 10, 20, 40)
MIN_TARGET_CASES = 45

# The keys of a stored record, after `labels`. Each holds a gain over the frozen probe, in points.
WITH_LABELS = "Adapted with the labels"
WITHOUT_LABELS = "Adapted without them"
PROBE_WITH_LABELS = "Frozen probe with the labels"
IN_DOMAIN = "In-domain probe"
METHODS = (WITH_LABELS, WITHOUT_LABELS, PROBE_WITH_LABELS, IN_DOMAIN)


class LabelBenchmark(PairBenchmark):
    def run_pair(self, source_name: str, target_name: str) -> Iterator[JsonObject]:
        """Yield one record for each of LABEL_COUNTS."""
        encoder, classes, samples = self.encoder, self.classes, self.hospitals[target_name]
        if len(samples) < MIN_TARGET_CASES:
            return
        source = build_domain(encoder, encoder.list_rows(self.hospitals[source_name]), classes)
        labelled_target = build_domain(encoder, encoder.list_rows(samples), classes)
        target = labelled_target._replace(y=None)
        y = data.encode_labels(samples, classes)
        probe = fit_source_probe([source], len(classes))
        model, _, teacher = adapt_model(encoder, [source], target, probe, self.settings)
        frozen_logits = self._predict_samples(probe, samples)
        scores = dict.fromkeys([WITH_LABELS, WITHOUT_LABELS], self._predict_samples(model, samples))
        scores[PROBE_WITH_LABELS] = frozen_logits
        (scores[IN_DOMAIN],) = cross_validate_probe([labelled_target], len(classes)) or []

        for count in LABEL_COUNTS:
            indices = choose_candidates(target, probe, teacher.pseudo_labels.p, {}, count)
            labelled_groups = {samples[index].group for index in indices}
            is_scored = torch.tensor([sample.group not in labelled_groups for sample in samples])
            if len(y[is_scored].unique()) < len(classes):
                continue
            if indices:
                labels = {samples[index].file: int(y[index]) for index in indices}
                result = adapt_model(encoder, [source], target, probe, self.settings, None, labels)
                scores[WITH_LABELS] = self._predict_samples(result.model, samples)
                rows = encoder.list_rows([samples[index] for index in indices])
                sources = [source, build_domain(encoder, rows, classes)]
                refitted_probe = fit_source_probe(sources, len(classes))
                scores[PROBE_WITH_LABELS] = self._predict_samples(refitted_probe, samples)
            frozen = compute_accuracy(y[is_scored], frozen_logits[is_scored])
            gains = {
                m: compute_accuracy(y[is_scored], scores[m][is_scored]) - frozen for m in METHODS
            }
            yield {"labels": count} | gains


def compute_accuracy(y: Tensor, scores: Tensor) -> float:
    """Balanced accuracy in points, from logits or probabilities (n, C)."""
    return 100 * compute_metrics(y, scores.softmax(1))["balanced_accuracy"]


def print_table(results: Mapping[str, Records]) -> None:
    print_header("Data", "Labels", "Pairs", *METHODS)
    for name, records in results.items():
        for count, pairs in group_by(list(records), "labels").items():
            gains = [f"{mean(pair[method] for pair in pairs):+.2f}" for method in METHODS]
            print_row(name, count, len(pairs), *gains)


def plot_gains(results: Mapping[str, Records]) -> Figure:
    """A panel for each data set, and a line for each of METHODS."""
    row_count = (len(results) + 2) // 3
    figure = Figure((11, 3.2 * row_count), layout="constrained")
    for index, (name, records) in enumerate(results.items()):
        axes = figure.add_subplot(row_count, 3, index + 1)
        by_count = group_by(list(records), "labels")
        for method, colour, style in zip(METHODS, COLOURS, ("o-", ".--", ".-", ".:")):
            gains = [mean(pair[method] for pair in pairs) for pairs in by_count.values()]
            axes.plot(list(by_count), gains, style, color=colour, label=method)
        axes.axhline(0, color="black", linewidth=0.5)
        axes.set(title=name, xlabel="target labels", ylabel="gain, points", xticks=LABEL_COUNTS)
    handles, _ = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, METHODS, loc="outside lower center", ncols=len(METHODS))
    return figure


def main() -> None:
    args = parse_args(__doc__)
    results = run_datasets(args, LabelBenchmark)
    print_table(results)
    plot_gains(results).savefig(args.output_directory / "labels.png", dpi=90)


if __name__ == "__main__":
    main()
