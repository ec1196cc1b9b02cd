"""The default recipe's pseudo-labels, and its decision whether they are reliable."""

import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, run_python
from simulation import compute_accuracy, label_target, make_embeddings
from sklearn.mixture import GaussianMixture
from sklearn.neighbors import kneighbors_graph

from robust import pseudo_labels
from robust.pseudo_labels import estimate_pseudo_labels


@pytest.mark.parametrize(
    "counts", [[100, 100], [180, 20], [20, 180], [150, 30, 20], [0, 100, 60], [12] * 30]
)
@pytest.mark.parametrize("shift", [0.0, 8.0])
def test_labels_under_shift_past_boundary_recover_classes_and_proportions(counts, shift):
    labels, y = label_target(counts, shift=shift)
    assert compute_accuracy(labels, y) > 0.95
    assert labels.is_reliable
    assert labels.overlap < 0.1
    assert torch.allclose(labels.proportions, torch.tensor(counts) / sum(counts), atol=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("gap", [1.5, 2.5, 4.0, 6.0])
@pytest.mark.parametrize("counts", [[150, 0], [0, 40], [0, 0, 100], [0] * 6 + [60]])
def test_labels_of_single_class_target_are_not_reliable(gap, counts):
    for seed, shift in enumerate([0, gap / 2, -gap / 2, gap], 1):
        labels, _ = label_target(counts, gap, shift, seed)
        assert not labels.is_reliable
        assert "change of prevalence" in labels.reason


@pytest.mark.parametrize(
    "row_count, offset, expected",
    [(60, 0.4, False), (60, 0.0, True), (200, 0.4, True)],
    ids=["may be subtypes", "on both sides of the boundary", "many rows"],
)
def test_labels_of_close_clusters_are_reliable_only_if_unshifted_or_large(
    row_count, offset, expected
):
    z_s, y_s = make_embeddings([60, 60], gap=12.0)
    z_t, _ = make_embeddings([row_count // 2] * 2, gap=6.0, seed=1)  # half the sources' distance
    z_t += offset * (z_s[y_s == 1].mean(0) - z_s[y_s == 0].mean(0))
    assert estimate_pseudo_labels([z_s], [y_s], z_t).is_reliable == expected


@pytest.mark.parametrize(
    "counts, gap, cause",
    [
        ([100, 100], 0.5, "overlap too much"),
        ([3, 2], 6, "too few cases"),
        ([1, 0], 6, "too few cases"),
    ],
)
def test_labels_when_unreliable_state_cause(counts, gap, cause):
    labels, _ = label_target(counts, gap)
    assert not labels.is_reliable
    assert cause in labels.reason


def test_mixture_without_priors_equals_scikit_learn(monkeypatch):
    for name in ("UNIFORM_PRIOR_WEIGHT", "SCALE_PRIOR_WEIGHT", "MIN_VARIANCE"):
        monkeypatch.setattr(pseudo_labels, name, 0)
    z, _ = make_embeddings([700, 300], gap=2.5, d=2)
    s = (z[:, :1] - z[:, 1:]).double() + 1
    mu = torch.tensor([[3.0], [-3.0]]).double()
    options = {"covariance_type": "tied", "means_init": mu, "tol": 1e-12, "max_iter": 500}
    oracle = GaussianMixture(2, random_state=0, **options).fit(s)
    fit = pseudo_labels.fit_mixtures(s, mu)[0]
    np.testing.assert_allclose(fit.mixture.means, oracle.means_, atol=1e-3)
    np.testing.assert_allclose(fit.responsibilities, oracle.predict_proba(s), atol=1e-3)
    log_joint = pseudo_labels.compute_log_density(s, fit.mixture) + fit.mixture.proportions.log()
    assert log_joint.logsumexp(1).mean().item() == pytest.approx(oracle.score(s), abs=1e-5)


def test_knn_graph_equals_scikit_learn():
    u, _ = make_embeddings([30, 30])
    A = kneighbors_graph(u, pseudo_labels.NEIGHBOUR_COUNT, metric="cosine").toarray()
    expected = (A + A.T) / (A + A.T).sum(1, keepdims=True)
    np.testing.assert_allclose(pseudo_labels.build_knn_graph(u), expected, atol=1e-6)


def test_source_gap_and_variance_equal_leave_one_group_out_loop():
    z, y = make_embeddings([24, 16], gap=1.5)
    groups = torch.arange(40) // 4
    source = pseudo_labels.describe_sources([z], [y], [groups], 2)
    u = (z.double().view(10, 4, -1).mean(1) - source.centre) @ source.whitening
    y = y[::4]
    squared_distance = (u[y == 1].mean(0) - u[y == 0].mean(0)).square().sum()
    scores = []
    for i in range(10):
        others = torch.arange(10) != i
        direction = u[others & (y == 1)].mean(0) - u[others & (y == 0)].mean(0)
        scores.append(u[i] @ direction / squared_distance)
    scores = torch.stack(scores)
    class_means = torch.stack([scores[y == c].mean() for c in (0, 1)])
    assert source.gap[0, 1].item() == pytest.approx(class_means.diff().item(), rel=1e-4)
    expected_variance = (scores - class_means[y]).square().mean().item()
    assert source.variance[0, 1].item() == pytest.approx(expected_variance, rel=1e-4)


def test_log_likelihood_of_absent_class_is_near_zero():
    labels, y = label_target([0, 100, 100])
    assert labels.log_likelihood[:, 0].min() > -0.1
    assert labels.log_likelihood[y == 1, 2].max() < -3


def test_labels_from_sources_that_each_lack_a_class_are_accurate():
    sources = [make_embeddings([60, 20, 0]), make_embeddings([0, 30, 90], shift=1.0, seed=2)]
    z_t, y_t = make_embeddings([30, 100, 60], shift=4.0, seed=1)
    assert compute_accuracy(estimate_pseudo_labels(*zip(*sources), z_t), y_t) > 0.95


def test_labels_with_groups_are_equal_within_group_and_ignore_its_size():
    z_s, y_s = make_embeddings([200, 200], gap=1.5)
    z_t, y_t = make_embeddings([320, 320], gap=1.5, shift=2.0, seed=1)
    groups = 7 * (torch.arange(640) // 16)
    labels = estimate_pseudo_labels([z_s], [y_s], z_t, groups)
    assert torch.equal(labels.p, labels.p[::16].repeat_interleave(16, 0))
    assert compute_accuracy(labels, y_t) == 1
    rows = torch.cat([torch.arange(640), torch.arange(16).repeat(100)])  # a far larger first group
    repeated = estimate_pseudo_labels([z_s], [y_s], z_t[rows], groups[rows])
    assert torch.allclose(repeated.p[:640], labels.p, atol=1e-3)


@pytest.mark.slow
def test_labels_beyond_max_fit_rows_with_rare_source_class_are_accurate():
    z_s, y_s = make_embeddings([20_000, 10])
    z_t, y_t = make_embeddings([16_000, 4_000], shift=4.0, seed=1)
    labels = estimate_pseudo_labels([z_s], [y_s], z_t)
    assert labels.is_reliable
    assert compute_accuracy(labels, y_t) > 0.98


@pytest.mark.slow
def test_labels_of_100_classes_are_accurate_with_bounded_fit_count():
    labels, y = label_target([8] * 100, gap=8.0, shift=4.0, d=128)
    assert labels.is_reliable
    assert compute_accuracy(labels, y) > 0.95
    shifts = pseudo_labels.list_initial_shifts(torch.randn(500, 99), torch.randn(100, 99))
    assert len(shifts) == 14


@pytest.mark.parametrize(
    "class_count, width, message", [(501, 4, "501 classes"), (2, 8193, "8193 wide")]
)
def test_labeller_above_size_limit_raises(class_count, width, message):
    z = torch.zeros(class_count, width)
    with pytest.raises(ValueError, match=message):
        estimate_pseudo_labels([z], [torch.arange(class_count)], z)


@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_labels_are_invariant_to_scale_constant_columns_and_order(scale):
    z_s, y_s = make_embeddings([40] * 3, gap=3.0)
    z_t, _ = make_embeddings([70, 30, 20], gap=3.0, shift=1.0, seed=1)
    scaled_s, scaled_t = (F.pad(z, (0, 9), value=2.0) * scale for z in (z_s, z_t))
    actual = estimate_pseudo_labels([scaled_s], [2 - y_s], scaled_t.flip(0))
    expected = estimate_pseudo_labels([z_s], [y_s], z_t)
    assert torch.allclose(expected.p, actual.p.flip(0, 1), atol=1e-2)


@pytest.mark.parametrize("y_s", [[0, 1], [0, 1, 2, 3, 4], [0, 0, 2, 2], [0, 0]])
@pytest.mark.parametrize("source_noise, target_noise", [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_labels_of_degenerate_input_are_finite(y_s, source_noise, target_noise):
    z_s = 1 + source_noise * make_embeddings([len(y_s)], d=3)[0]
    z_t = 1 + target_noise * make_embeddings([6], d=3, seed=1)[0]
    labels = estimate_pseudo_labels([z_s], [torch.tensor(y_s)], z_t)
    assert torch.allclose(labels.p.sum(1), torch.ones(6))
    assert labels.log_likelihood.isfinite().all()
    assert 0 <= labels.confidence <= 1
    assert 0 <= labels.overlap <= 1


def test_labeller_called_twice_is_deterministic_and_keeps_global_random_state():
    state = torch.get_rng_state()
    first, _ = label_target([50, 20], gap=2.0)
    second, _ = label_target([50, 20], gap=2.0)
    assert torch.equal(first.p, second.p)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.slow
def test_module_copied_to_empty_directory_runs(tmp_path):
    shutil.copy(ROOT / "robust/pseudo_labels.py", tmp_path)
    program = """
import torch
from pseudo_labels import estimate_pseudo_labels
y = torch.arange(80) % 2
z = torch.randn(80, 8) + 9 * y[:, None]
print(estimate_pseudo_labels([z], [y], z + 5).p.argmax(1).equal(y))
"""
    assert run_python("-c", program, cwd=tmp_path).strip() == "True"


def test_labels_with_one_source_case_per_class_are_unreliable():
    z_s, y_s = make_embeddings([20, 20])
    z_t, _ = make_embeddings([30, 30], seed=1)
    labels = estimate_pseudo_labels([z_s], [y_s], z_t, source_groups=[y_s])
    assert not labels.is_reliable
    assert "the sources have too few cases" in labels.reason


def test_labels_with_int32_sources_lacking_last_class_have_all_columns():
    z_s, y_s = make_embeddings([20, 20])
    labels = estimate_pseudo_labels([z_s], [y_s.int()], z_s, class_count=3)
    assert labels.log_likelihood.shape == (40, 3)
    assert not labels.p[:, 2].any()
