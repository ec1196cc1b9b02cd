"""The frozen probe. test_paper.py also compares it with scikit-learn's discriminant."""

import pytest
import torch
import torch.nn.functional as F
from oracles import normalise_logits
from simulation import make_anisotropic_embeddings

from robust import pseudo_labels
from robust.head import ProjectionHead
from robust.probe import fit_probe


def test_probe_with_source_that_lacks_class_equals_loop(monkeypatch):
    monkeypatch.setattr(pseudo_labels, "BLOCK_ROWS", 32)
    sources = [
        make_anisotropic_embeddings([50, 10, 30]),
        make_anisotropic_embeddings([5, 70, 0], seed=1),
    ]
    means = []
    S = torch.zeros(16, 16).double()
    for c in range(3):
        groups = [z[y == c].double() for z, y in sources if c in y]  # one per source
        mean = sum(group.mean(0) for group in groups) / len(groups)
        means.append(mean)
        for group in groups:
            for residual in group - mean:
                S += torch.outer(residual, residual) / len(group) / len(groups) / 3
    precision = (S + (S @ S).trace() / S.trace() / 4 * torch.eye(16)).inverse()
    z, _ = sources[0]
    expected = [[-(row - mean) @ precision @ (row - mean) for mean in means] for row in z]

    probe = fit_probe(*zip(*sources), 3)
    assert torch.allclose(normalise_logits(probe(z)), normalise_logits(expected), atol=1e-5)


@pytest.mark.parametrize("d, gap", [(8, 1.0), (200, 1.0), (200, 3.0)])
def test_probe_on_new_rows_has_confidence_near_accuracy(d, gap):
    z, y = make_anisotropic_embeddings([150, 150], d, gap)
    z_test, y_test = make_anisotropic_embeddings([2000, 2000], d, gap, seed=1)
    confidence, predictions = fit_probe([z], [y], 2)(z_test).softmax(1).max(1)
    accuracy = (predictions == y_test).float().mean()
    assert abs(confidence.mean() - accuracy) < 0.1


@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_probe_with_scale_offset_and_constant_columns_gives_same_probabilities(scale):
    z, y = make_anisotropic_embeddings([30, 30])
    transformed = F.pad(z + 5, (0, 100), value=7.0) * scale
    actual = fit_probe([transformed], [y], 2)(transformed).softmax(1)
    expected = fit_probe([z], [y], 2)(z).softmax(1)
    assert torch.allclose(expected, actual, atol=1e-3)


@pytest.mark.parametrize("counts", [[1, 1], [1, 3], [2, 0, 2], [3, 0]])
def test_probe_on_tiny_source_fits_it_and_never_predicts_absent_class(counts):
    z, y = make_anisotropic_embeddings(counts, d=64, gap=20.0)
    p = fit_probe([z], [y], len(counts))(z).softmax(1)
    assert torch.equal(p.argmax(1), y)
    assert not p[:, torch.tensor(counts) == 0].any()


def test_probe_on_identical_rows_gives_uniform_probabilities():
    z = torch.ones(4, 3)
    probe = fit_probe([z], [torch.tensor([0, 0, 1, 1])], 2)
    assert torch.allclose(probe(z).softmax(1), torch.tensor(0.5))


def test_probe_from_bf16_rows_is_frozen_fp32_and_keeps_global_random_state():
    z, y = make_anisotropic_embeddings([20, 20])
    state = torch.get_rng_state()
    probe = fit_probe([z.bfloat16()], [y], 2)
    assert torch.equal(state, torch.get_rng_state())
    for parameter in probe.parameters():
        assert parameter.dtype == torch.float32
        assert not parameter.requires_grad


def test_head_standardisation_on_its_input_gives_mean_variance_of_one():
    z, _ = make_anisotropic_embeddings([20, 20])
    head = ProjectionHead(16)
    head.fit_standardisation(z)
    assert ((z - head.mean) / head.scale).square().mean().item() == pytest.approx(1)


def test_head_standardisation_on_one_row_has_positive_scale():
    head = ProjectionHead(3)
    head.fit_standardisation(torch.ones(1, 3))
    assert head.scale > 0
