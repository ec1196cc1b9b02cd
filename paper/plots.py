"""Builds matplotlib figures from numbers. It reads and writes no files."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from sklearn.manifold import TSNE
from sklearn.metrics import auc, roc_curve
from torch import Tensor

from storage.files import JsonObject

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000", "#F0E442")
GOLDEN_RATIO_STEP = 0.382  # along a colour map, which keeps any number of colours apart
FROZEN_COLOUR = "#999999"
PREDICTED_SUFFIX = " (predicted)"  # of the class of a patch that has no label
CAVEAT = "Mixing the hospitals is no evidence of accuracy: wrong pseudo-labels mix them too."

Log = list[JsonObject]  # one entry for each epoch
RocInput = tuple[np.ndarray, dict[str, np.ndarray]]  # labels (n,), and each model's p (n, C)


def escape_label(name: str) -> str:
    """matplotlib reads `$` as mathematics, and omits a name that starts with `_` from legends."""
    name = name.replace("$", r"\$")
    return " " + name[1:] if name.startswith("_") else name


def plot_tsne(
    embeddings: dict[str, Tensor], hospitals: Sequence[str], classes: dict[str, list[str]]
) -> Figure:
    """A row of two panels for `frozen` and for `adapted`, which are the keys of both dictionaries.

    The panels are coloured by each patch's hospital and by its class. No colour serves both.
    """
    class_names = {c.removesuffix(PREDICTED_SUFFIX) for names in classes.values() for c in names}
    keys = [("hospital", name) for name in sorted(set(hospitals))]
    keys += [("class", name) for name in sorted(class_names)]
    palette: Sequence = COLOURS
    if len(keys) > len(COLOURS):
        palette = [colormaps["turbo"](i * GOLDEN_RATIO_STEP % 1) for i in range(len(keys))]
    colours = dict(zip(keys, palette))

    def plot_panel(axes: Axes, points: np.ndarray, variable: str, values: Sequence[str]) -> None:
        for value in sorted(set(values)):
            style = {"marker": "x", "lw": 0.7} if value.endswith(PREDICTED_SUFFIX) else {"lw": 0}
            style["color"] = colours[variable, value.removesuffix(PREDICTED_SUFFIX)]
            x, y = points[np.array(values) == value].T
            axes.scatter(x, y, s=9, label=escape_label(value), **style)
        axes.set(xticks=[], yticks=[])
        axes.legend(markerscale=2, fontsize="small")

    figure = Figure((8.5, 7.5), layout="constrained")
    for (left, right), name in zip(figure.subplots(2, 2), ("frozen", "adapted")):
        z = embeddings[name].cpu().numpy()
        points = TSNE(perplexity=min(30, (len(z) - 1) / 3), random_state=0).fit_transform(z)
        plot_panel(left, points, "hospital", hospitals)
        left.set_title(f"{name}, by hospital")
        plot_panel(right, points, "class", classes[name])
        right.set_title(f"{name}, by class")
    figure.supxlabel(CAVEAT, fontsize="small")
    return figure


def plot_robustness(indices: dict[str, float]) -> Figure:
    """A bar for each Robustness Index. The first is the frozen encoder's."""
    longest_name = max(len(name) for name in indices)
    figure = Figure((6 + 0.07 * longest_name, 1.4 + 0.28 * len(indices)), layout="constrained")
    axes = figure.subplots()
    colours = [FROZEN_COLOUR] + [COLOURS[0]] * (len(indices) - 1)
    bars = axes.barh(
        [escape_label(name) for name in indices], list(indices.values()), color=colours
    )
    axes.bar_label(bars, fmt="%.3f", padding=3)
    axes.set(xlim=(0, 1.1), ylim=(len(indices) - 0.4, -0.6))
    axes.set_xlabel("Robustness Index, all hospitals (higher is better)")
    figure.supxlabel(CAVEAT, fontsize="small")
    return figure


def plot_gain_matrix(gains: dict[tuple[str, str], float], title: str) -> Figure:
    """`gains` is by (source, target), in points."""
    names = sorted({name for pair in gains for name in pair})
    matrix = np.array([[gains.get((source, t), np.nan) for t in names] for source in names])
    figure = Figure((3.5 + 0.8 * len(names), 2.5 + 0.7 * len(names)), layout="constrained")
    axes = figure.subplots()
    limit = 1.6 * max(1.0, float(np.nanmax(np.abs(matrix))))  # keeps the cells pale behind text
    image = axes.imshow(matrix, cmap="RdBu", vmin=-limit, vmax=limit)
    figure.colorbar(image, label="points of balanced accuracy")
    for (source, target), gain in gains.items():
        axes.text(
            names.index(target), names.index(source), f"{gain:+.1f}", ha="center", va="center"
        )
    labels = [escape_label(name) for name in names]
    axes.set_xticks(range(len(names)), labels, rotation=30, ha="right")
    axes.set_yticks(range(len(names)), labels)
    axes.set(xlabel="target", ylabel="source", title=title)
    return figure


def plot_roc(hospitals: dict[str, RocInput], classes: Sequence[str]) -> Figure:
    """A panel for each hospital. Each class is plotted against the rest; of two, the last."""
    figure = Figure((4.8 * len(hospitals), 4.8), layout="constrained")
    all_axes = figure.subplots(1, len(hospitals), squeeze=False)[0]
    for axes, (title, (y, probabilities)) in zip(all_axes, hospitals.items()):
        plotted_classes = [1] if len(classes) == 2 else np.unique(y).tolist()
        for c, colour in zip(plotted_classes, cycle(COLOURS)):
            for model, p in probabilities.items():
                false_rates, true_rates, _ = roc_curve(y == c, p[:, c])
                area = 100 * auc(false_rates, true_rates)
                label = f"{escape_label(classes[c])}, {model} (AUROC {area:.1f})"
                style = "--" if model == "frozen" else "-"
                axes.plot(false_rates, true_rates, style, color=colour, label=label)
        axes.plot([0, 1], [0, 1], ":", color=FROZEN_COLOUR)
        axes.set(xlabel="1 - specificity", ylabel="sensitivity", title=escape_label(title))
        if len(plotted_classes) <= len(COLOURS):
            axes.legend(loc="lower right", fontsize="small")
    return figure


def plot_curves(logs: dict[str, list[Log]], first_class: str) -> Figure:
    """A panel for each logged metric, a colour for each key of `logs`, and a line for each run."""
    titles = {
        "ce": "source cross-entropy",
        "lmmd": "LMMD",
        "scale": "embedding scale, over frozen",
        "target_shares": f"target predicted as {escape_label(first_class)}",
    }
    logged_keys = {key for group in logs.values() for log in group for key in log[0]}
    metrics = [metric for metric in titles if metric in logged_keys]
    figure = Figure((3.8 * len(metrics), 3.3), layout="constrained")
    for axes, metric in zip(figure.subplots(1, len(metrics), squeeze=False)[0], metrics):
        for colour, (name, group) in zip(COLOURS, logs.items()):
            for index, log in enumerate(log for log in group if metric in log[0]):
                epochs = [entry["epoch"] for entry in log]
                values = [np.ravel(entry[metric])[0] for entry in log]  # of the first class
                label = escape_label(name) if index == 0 else None
                axes.plot(epochs, values, ".-", ms=3, lw=1, alpha=0.7, color=colour, label=label)
        upper_limit = 1 if metric == "target_shares" else None
        axes.set(title=titles[metric], xlabel="epoch", ylim=(0, upper_limit))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.axes[0].legend()
    return figure
