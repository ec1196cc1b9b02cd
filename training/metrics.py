"""A classifier's scores, as fractions, and their 95% intervals."""

import numpy as np
import torch
from torch import Tensor

from storage.files import JsonObject

SCORE_TITLES = {"balanced_accuracy": "balanced accuracy", "macro_f1": "macro F1", "auroc": "AUROC"}
MIN_PROBABILITY = 1e-15  # keeps the log loss finite
RESAMPLE_COUNT = 4000
MIN_GROUP_COUNT = 5  # in each class, for an interval


def compute_metrics(y: Tensor, p: Tensor, frozen_p: Tensor | None = None) -> JsonObject:
    """For labels y (n,), with -1 for unlabelled, and probabilities p (n, C).

    Given the frozen model's probabilities, the result also has its scores under `frozen`, and the
    number of predictions that differ under `changed`. docs/runs.md lists the keys.
    """
    predictions = p.argmax(1)
    predicted_counts = predictions.bincount(minlength=p.shape[1])
    metrics: JsonObject = {
        "n": len(y),
        "predicted_shares": (predicted_counts.double() / len(y)).tolist(),
    }
    is_labelled = y >= 0
    if is_labelled.any():
        metrics |= score_labelled_rows(y[is_labelled], p[is_labelled])
    if frozen_p is not None:
        metrics["frozen"] = compute_metrics(y, frozen_p)
        metrics["changed"] = int((predictions != frozen_p.argmax(1)).sum())
    return metrics


def score_labelled_rows(y: Tensor, p: Tensor) -> JsonObject:
    C = p.shape[1]
    confusion = (y * C + p.argmax(1)).bincount(minlength=C * C).view(C, C)  # rows: true classes
    correct_counts = confusion.diag().double()
    true_counts = confusion.sum(1)
    f1_denominators = true_counts + confusion.sum(0)
    present_classes = true_counts.nonzero()[:, 0].tolist()

    auroc = None
    if len(present_classes) > 1:
        # One class against the rest. With two classes, both areas are equal except for rounding.
        areas = [compute_auroc(y == c, p[:, c]) for c in (present_classes if C > 2 else [1])]
        auroc = sum(areas) / len(areas)
    losses = -p[torch.arange(len(y)), y].double().clamp_min(MIN_PROBABILITY).log()
    class_losses = y.bincount(losses, minlength=C) / true_counts
    return {
        "labelled": len(y),
        "balanced_accuracy": (correct_counts / true_counts)[present_classes].mean().item(),
        "macro_f1": (2 * correct_counts / f1_denominators)[f1_denominators > 0].mean().item(),
        "auroc": auroc,
        "log_loss": class_losses[present_classes].mean().item(),
        "confusion": confusion.tolist(),
    }


def compute_auroc(is_positive: Tensor, scores: Tensor) -> float:
    """The probability that a positive row outscores a negative one. A tie counts half."""
    negatives = scores[~is_positive].sort().values
    positives = scores[is_positive]
    lower_counts = torch.searchsorted(negatives, positives)
    lower_or_equal_counts = torch.searchsorted(negatives, positives, right=True)
    pair_count = len(positives) * len(negatives)
    return (lower_counts + lower_or_equal_counts).sum().item() / (2 * pair_count)


# ---- Intervals -----------------------------------------------------------------------------------
#
# Counts have a last axis of 3: all rows, those that the model gets right, and those that the frozen
# model gets right.


def bootstrap_intervals(
    y: Tensor, p: Tensor, frozen_p: Tensor | None, groups: Tensor
) -> JsonObject:
    """`interval` for balanced accuracy, and `gain_interval` for its gain over `frozen_p`.

    It is a paired bootstrap of whole `groups` (n,), and all rows must be labelled. The result is
    empty if a class has fewer than MIN_GROUP_COUNT groups.
    """
    counts = count_outcomes(y, p, p if frozen_p is None else frozen_p, groups)  # (groups, C, 3)
    group_count = int((counts[..., 0] > 0).sum(0).min())
    if group_count < MIN_GROUP_COUNT:
        return {}
    models_differ = frozen_p is not None and not torch.allclose(p, frozen_p)
    totals = resample_counts(counts, models_differ)  # (resamples, C, 3)
    resampled = (totals[..., 1:] / totals[..., :1]).mean(1)  # (resamples, 2)
    observed = counts.sum(0)
    accuracy, frozen_accuracy = (observed[:, 1:] / observed[:, :1]).mean(0)

    intervals = {"interval": compute_interval(resampled[:, 0], accuracy, group_count, minimum=0)}
    if frozen_p is not None:
        gains = resampled[:, 0] - resampled[:, 1]
        gain = accuracy - frozen_accuracy
        intervals["gain_interval"] = compute_interval(gains, gain, group_count, minimum=-1)
    return intervals


def count_outcomes(y: Tensor, p: Tensor, frozen_p: Tensor, groups: Tensor) -> np.ndarray:
    """(groups, classes that are present, 3)."""
    outcomes = torch.stack([torch.ones_like(y), p.argmax(1) == y, frozen_p.argmax(1) == y], 1)
    classes, class_index = y.unique(return_inverse=True)
    group_ids, group_index = groups.unique(return_inverse=True)
    counts = np.zeros((len(group_ids), len(classes), 3))
    np.add.at(counts, (group_index.numpy(), class_index.numpy()), outcomes.numpy())
    return counts


def resample_counts(counts: np.ndarray, models_differ: bool) -> np.ndarray:
    """A Bayesian bootstrap (Rubin 1981): groups get random weights, so no class goes missing."""
    rng = np.random.default_rng(0)
    # Groups with equal counts share one weight, which is distributed as the sum of theirs.
    patterns, frequencies = np.unique(counts, axis=0, return_counts=True)
    weights = rng.gamma(frequencies, size=(RESAMPLE_COUNT, len(frequencies)))
    totals = np.tensordot(weights, patterns, 1)

    # Add one row to each class, spread over all outcomes, so that an unseen outcome stays possible.
    outcomes = [[1, 1, 1], [1, 0, 0]]
    if models_differ:
        outcomes += [[1, 1, 0], [1, 0, 1]]
    shape = (RESAMPLE_COUNT, counts.shape[1], len(outcomes))
    return totals + rng.gamma(1 / len(outcomes), size=shape) @ np.array(outcomes)


def compute_interval(
    resampled: np.ndarray, estimate: float, group_count: int, minimum: float
) -> list[float]:
    """[low, high] within [minimum, 1]. It contains `estimate`."""
    # A bootstrap of few groups is too narrow. Widen it by about Student's t over the normal
    # quantile, and by a correction for the underestimated variance.
    degrees = group_count - 1
    widening = (1 + 1.22 / degrees + 1.6 / degrees**2) * ((group_count + 1) / degrees) ** 0.5
    low, median, high = np.quantile(resampled, [0.025, 0.5, 0.975])
    low = median - widening * (median - low)
    high = median + widening * (high - median)
    return [float(max(minimum, min(low, estimate))), float(min(1, max(high, estimate)))]
