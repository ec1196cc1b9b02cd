"""Undefined scores, and intervals. test_paper.py compares the scores with scikit-learn's."""

import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from simulation import make_predictions

from training import metrics

PROBABILITIES = torch.tensor([[0.9, 0.1], [0.2, 0.8]])


def test_metrics_with_one_class_have_no_auroc():
    assert metrics.compute_metrics(torch.tensor([1, 1]), PROBABILITIES)["auroc"] is None


def test_metrics_without_labels_have_only_row_count_and_predicted_proportions():
    actual = metrics.compute_metrics(torch.tensor([-1, -1]), PROBABILITIES)
    assert actual == {"n": 2, "predicted_shares": [0.5, 0.5]}


def test_metrics_with_frozen_probabilities_count_changed_predictions():
    frozen_p = PROBABILITIES[[0, 0]]
    assert metrics.compute_metrics(torch.tensor([0, 1]), PROBABILITIES, frozen_p)["changed"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "groups_per_class, group_size, accuracy",
    [(6, 20, 0.8), (20, 10, 0.7), (12, 1, 0.85), (100, 1, 0.97)],
)
def test_intervals_on_clustered_data_cover_true_values(
    groups_per_class, group_size, accuracy, monkeypatch
):
    """Each group has its own accuracy, and its own gain over the frozen model."""
    monkeypatch.setattr(metrics, "RESAMPLE_COUNT", 1000)
    rng = np.random.default_rng(0)
    group_count = 2 * groups_per_class
    groups = torch.arange(group_count).repeat_interleave(group_size)
    y = groups % 2
    true_values = {"interval": accuracy, "gain_interval": 0.1 * accuracy}
    is_covered = {key: [] for key in true_values}
    for _ in range(400):
        adapted_accuracies = rng.beta(5 * accuracy, 5 * (1 - accuracy), group_count)
        frozen_accuracies = adapted_accuracies * rng.beta(4.5, 0.5, group_count)
        difficulty = rng.random(len(y))
        p = make_predictions(y, difficulty < adapted_accuracies[groups])
        frozen_p = 0.1 + 0.8 * make_predictions(y, difficulty < frozen_accuracies[groups])
        intervals = metrics.bootstrap_intervals(y, p, frozen_p, groups)
        for key, true_value in true_values.items():
            low, high = intervals[key]
            is_covered[key].append(low <= true_value <= high)
    for key in true_values:
        assert 0.91 <= np.mean(is_covered[key]) < 1


@pytest.fixture
def predictions():
    """y and p for 2000 rows, of which 1600 are predicted correctly."""
    y = torch.arange(2000) % 2
    return y, make_predictions(y, torch.arange(2000) < 1600)


def test_gain_interval_of_identical_models_is_zero(predictions):
    y, p = predictions
    assert metrics.bootstrap_intervals(y, p, p, torch.arange(2000))["gain_interval"] == [0, 0]


def test_interval_of_independent_rows_equals_binomial_interval(predictions):
    y, p = predictions
    actual = metrics.bootstrap_intervals(y, p, p, torch.arange(2000))["interval"]
    assert actual == pytest.approx(binomtest(1600, 2000).proportion_ci(), abs=0.002)


def test_intervals_with_four_groups_per_class_are_absent(predictions):
    y, p = predictions
    assert metrics.bootstrap_intervals(y, p, p, torch.arange(2000) % 8) == {}
