"""What the recipes do to a target's accuracy, on simulated hospitals and on the shared data."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    SHARED,
    compute_relative_error,
    needs_data,
    read_json,
    read_log,
    run_expecting_error,
    run_script,
)
from safetensors.torch import load_file
from simulation import make_embeddings, train_and_score, train_head, write_feature_table

from bench.baselines import published_lmmd
from lmmd import lmmd
from robust.loops import scale_invariant_lmmd
from robust.probe import fit_probe
from robust.pseudo_labels import estimate_pseudo_labels
from robust.teacher import compute_teacher_logits


@pytest.mark.slow
@pytest.mark.parametrize("counts", [(150, 150), (270, 30), (30, 270), (200, 70, 30)])
@pytest.mark.parametrize("length", [{}, {"epochs": 50}], ids=["default", "long"])
def test_adaptation_at_any_proportions_corrects_shift(counts, length):
    adapted, frozen = train_and_score(counts, shift=4, **length)
    assert adapted > 0.9
    assert adapted > frozen + 0.1


@pytest.mark.parametrize("shift", [0, 4])
def test_adaptation_with_overlapping_classes_does_not_raise_log_loss(shift):
    adapted, frozen = train_and_score((150, 150), shift, gap=3, metric="log_loss")
    assert adapted < frozen + 0.03


@pytest.mark.slow
@pytest.mark.parametrize(
    "counts, options",
    [
        ((300, 0), {}),
        ((294, 6), {}),
        ((150, 150, 0), {"source_count": 2}),
        ((3, 2), {}),
        ((270, 30), {"gap": 0.7}),
        ((10,) * 30, {}),
        ((10,) * 30, {"steps": 10}),
        ((), {"source_count": 3}),
    ],
)
def test_recipe_without_shift_stays_at_probe_accuracy(counts, options):
    adapted, frozen = train_and_score(counts, **options)
    assert adapted > frozen - 0.03


@pytest.mark.slow
def test_recipes_with_rare_class_lose_accuracy_only_at_constant_lambda():
    robust, frozen = train_and_score((285, 15), gap=3)
    paper, _ = train_and_score((285, 15), gap=3, recipe="paper", lam_schedule="constant")
    assert robust > frozen - 0.03 > paper


def test_adaptation_step_on_whole_data_has_documented_loss():
    z_s, y_s = make_embeddings([15, 15], gap=4.0)
    z_t, _ = make_embeddings([20, 10], gap=4.0, shift=1.0, seed=1)
    # A batch is all of the data, and lr=0 leaves the weights unchanged.
    model, probe, log, labels = train_head([(z_s, y_s)], z_t, steps=1, batch_size=60, lr=0)
    teacher = (0.4 * probe(z_t) + 0.8 * labels.log_likelihood).softmax(1)
    row_losses = -(teacher * model(z_t).log_softmax(1)).sum(1)
    L_target = (row_losses @ teacher / teacher.sum(0)).mean()
    L_ce = F.cross_entropy(model(z_s), y_s)
    L_lmmd = published_lmmd(z_s, y_s, z_t, teacher)
    expected = L_ce + 1.5 * (L_lmmd + L_target)
    assert log[0]["loss"] == pytest.approx(expected.item(), rel=1e-4)
    assert log[0]["lam"] == 1.5


def test_scale_invariant_lmmd_has_value_of_lmmd_and_its_true_gradient():
    z_s = torch.randn(6, 3).double().requires_grad_()
    z_t = torch.randn(6, 3).double().requires_grad_()
    y = torch.arange(6) % 2
    assert (
        compute_relative_error(scale_invariant_lmmd(z_s, y, z_t, y), lmmd(z_s, y, z_t, y)) < 1e-12
    )
    assert torch.autograd.gradcheck(lambda a, b: scale_invariant_lmmd(a, y, b, y), (z_s, z_t))


@pytest.mark.slow
@pytest.mark.parametrize("d", [32, 768])
@pytest.mark.parametrize("has_target", [True, False])
def test_head_after_training_keeps_scale_and_units_of_frozen_embedding(d, has_target):
    sources = [make_embeddings([60, 60], gap=8.0, d=d, seed=k) for k in range(2)]
    sources = [(0.05 * z + 3, y) for z, y in sources]
    z_t = 0.05 * make_embeddings([80, 40], gap=8.0, shift=4.0, d=d, seed=5)[0] + 3
    model, _, log, _ = train_head(sources, z_t if has_target else None, steps=100)
    assert 0.5 < log[-1]["scale"] < 2
    assert 0.5 < model.f(z_t).std(0).mean() / z_t.std(0).mean() < 2
    assert model.f(z_t).mean().item() == pytest.approx(3, abs=0.05)


def test_generalisation_after_training_interpolates_to_probe_with_weight_09():
    sources = [make_embeddings([20, 20], seed=k) for k in range(2)]
    model, probe, _, _ = train_head(sources, None, steps=2, lr=0)
    z = sources[0][0]
    # Before the interpolation, the untrained g gives 0.4 times the probe's logits.
    assert torch.allclose(model(z), (0.1 * 0.4 + 0.9) * probe(z), atol=1e-4)


def test_train_da_and_train_slide_on_single_class_features_keep_frozen_model(tmp_path):
    hospitals = {"A": make_embeddings([8, 8]), "T": make_embeddings([0, 20], shift=2.0, seed=1)}
    table = write_feature_table(tmp_path, hospitals)
    arguments = "--source A --target T --device cpu --data", table
    stdout = run_script("train_da.py", *arguments, "--out", tmp_path / "run")
    result = read_json(tmp_path / "run/metrics.json")["hospitals"]["T"]
    assert "Kept the frozen probe" in stdout
    assert result["decision"] in stdout
    assert (result["adapted"], result["trust"], result["changed"]) == (False, 0, 0)
    assert result["log_loss"] == pytest.approx(result["frozen"]["log_loss"])
    assert (tmp_path / "run/log.jsonl").read_text() == ""

    command = "train_slide.py --epochs 2 --run", tmp_path / "run"
    run_script(*command, *arguments, "--out", tmp_path / "slide")
    result = read_json(tmp_path / "slide/metrics.json")["hospitals"]["T"]
    assert result["log_loss"] == pytest.approx(result["frozen"]["log_loss"])


@pytest.mark.slow
def test_export_after_single_class_target_equals_base_encoder(
    patches, fast_training_args, encoder, tmp_path
):
    command = "train_da.py --source", patches / "A", "--target", patches / "B/tumour"
    stdout = run_script(*command, *fast_training_args, "--out", tmp_path)
    assert "Kept the frozen probe" in stdout
    assert "changed 0 of 8" in stdout
    run_script("export.py", tmp_path)
    run_script("figures.py", tmp_path)
    exported = load_file(tmp_path / "merged/model.safetensors")
    base = load_file(encoder / "model.safetensors")
    assert all(torch.equal(exported[name], base[name]) for name in base)


@pytest.mark.parametrize(
    "class_count, width, message", [(501, 2, "limit is 500"), (2, 8193, "limit is 8192")]
)
def test_train_da_above_size_limit_is_rejected(class_count, width, message, tmp_path):
    hospitals = {"A": (torch.randn(class_count, width), torch.arange(class_count))}
    hospitals["T"] = torch.randn(1, width), torch.zeros(1, dtype=torch.long)
    table = write_feature_table(tmp_path, hospitals)
    command = "train_da.py --source A --target T --data", table
    assert message in run_expecting_error(*command, "--out", tmp_path / "run")


@pytest.mark.slow
def test_lora_on_demo_improves_target_and_keeps_scale(require_hub, tmp_path):
    command = "train_da.py --source h1 --target h2 --steps 40 --batch-size 32"
    stdout = run_script(command, "--out", tmp_path)
    result = read_json(tmp_path / "metrics.json")["hospitals"]["h2"]
    assert result["balanced_accuracy"] > result["frozen"]["balanced_accuracy"] + 0.1
    assert "recipe robust" in stdout
    assert "Adapted the model" in stdout
    assert np.allclose(result["estimated_shares"], 0.5, atol=0.1)
    assert 0.5 < read_log(tmp_path)[-1]["scale"] < 2


@pytest.mark.slow
@needs_data
def test_train_da_on_normal_colon_patches_keeps_probe(require_hub, tmp_path):
    hospitals = "--source", SHARED / "colon/glas", "--target", SHARED / "colon/ebhi/normal"
    run_script("train_da.py --model dino-s --img-size 64", *hospitals, "--out", tmp_path)
    result = read_json(tmp_path / "metrics.json")["hospitals"]["normal"]
    assert not result["adapted"]
    assert result["changed"] == 0


@pytest.mark.parametrize("counts, shift", [((10, 10), 16), ((20, 20), 16), ((150, 150), 24)])
def test_teacher_under_shift_beyond_class_distance_follows_pseudo_labels(counts, shift):
    z_s, y_s = make_embeddings([40, 40], gap=8.0)
    z_t, y_t = make_embeddings(counts, gap=8.0, shift=shift, seed=1)
    probe = fit_probe([z_s], [y_s], 2)
    labels = estimate_pseudo_labels([z_s], [y_s], z_t)
    assert labels.is_reliable
    assert not probe(z_t).argmax(1).any()  # the probe predicts one class
    assert torch.equal(compute_teacher_logits(probe, z_t, labels).argmax(1), y_t)
