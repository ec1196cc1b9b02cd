"""embed.py --format h5, and the scores that a run on feature files gives back."""

import shutil

import h5py
import numpy as np
import pytest
import torch
from feature_file_helpers import apply_stored_head, read_h5_features, write_cohort, write_h5
from helpers import (
    compute_relative_error,
    read_directory,
    read_json,
    read_table,
    run_expecting_error,
    run_expecting_partial_failure,
    run_script,
    write_table,
)
from safetensors.torch import load_file
from simulation import make_samples
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from paper import plots
from training.cross_validation import cross_validate_probe
from training.domains import Domain
from training.report import Predictions, score_hospital

TRAIN_COMMAND = "train_da.py --source A --target T --device cpu --steps 20"


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_cohort(tmp_path_factory.mktemp("cohort"))


@pytest.fixture(scope="module")
def run(table):
    run_script(TRAIN_COMMAND, "--data", table, "--out", table.parent / "run")
    return table.parent / "run"


def build_embed_command(run, table, output_directory):
    flags = "--run", run, "--data", table, "--out", output_directory
    return "embed.py --format h5 --device cpu --target T", *flags


# ---- Adapted features ----------------------------------------------------------------------------


def test_embed_h5_with_each_layout_changes_only_features(run, tmp_path):
    bag = np.random.default_rng(0).normal(size=(9, 12)).astype(np.float16)
    coords = np.arange(18.0).reshape(9, 2)
    write_h5(tmp_path / "stamp.1.h5", {"extractor": "uni", "unit": "um"}, feats=bag, coords=coords)
    write_h5(
        tmp_path / "trident.h5", encoder="uni_v1", features=bag[None].astype("f4"), coords=coords
    )
    with h5py.File(tmp_path / "trident.h5", "a") as file:
        file["coords"].attrs["patch_size"] = 256
    torch.save(
        {"features": torch.tensor(bag), "coords": torch.tensor(coords)}, tmp_path / "clam.pt"
    )
    rows = [[name, "T", ""] for name in ("stamp.1.h5", "trident.h5", "clam.pt")]
    run_script(*build_embed_command(run, write_table(tmp_path / "t.csv", rows), tmp_path / "out"))

    expected = apply_stored_head(run, torch.tensor(bag).float())
    assert compute_relative_error(expected, torch.tensor(bag)) > 0.01
    layouts = {
        "stamp.1": ("feats", "f2", 2),
        "trident": ("features", "f4", 3),
        "clam": ("features", "f4", 2),
    }
    for stem, (key, dtype, dimension_count) in layouts.items():
        with h5py.File(tmp_path / f"out/{stem}.h5") as file:
            assert set(file) == {key, "coords"}
            assert (file[key].dtype, file[key].ndim) == (dtype, dimension_count)
            assert compute_relative_error(torch.tensor(file[key][()]), expected) < 1e-3
            assert np.array_equal(file["coords"], coords)
            assert file.attrs["pfm_lmmd_run"] == "run"
    with (
        h5py.File(tmp_path / "out/stamp.1.h5") as stamp,
        h5py.File(tmp_path / "out/trident.h5") as trident,
    ):
        assert (stamp.attrs["extractor"], stamp.attrs["unit"]) == ("uni", "um")
        assert trident["features"].attrs["encoder"] == "uni_v1"
        assert trident["coords"].attrs["patch_size"] == 256


def test_commands_with_adapted_files_neither_mix_nor_adapt_them_again(run, table, tmp_path):
    run_script(*build_embed_command(run, table, tmp_path / "out"), "--target A")
    rows = [[tmp_path / "out" / r["path"], r["hospital"], r["label"]] for r in read_table(table)]
    adapted = write_table(tmp_path / "adapted.csv", rows)
    rows[0][0] = table.parent / "A0.h5"
    mixed = write_table(tmp_path / "mixed.csv", rows)
    flags = "--out", tmp_path / "next"
    assert "adapted twice" in run_expecting_error(TRAIN_COMMAND, "--data", adapted, *flags)
    for command in [
        (TRAIN_COMMAND, "--data", mixed, *flags),
        ("eval.py", run, "--target T --data", adapted, *flags),
        build_embed_command(run, adapted, tmp_path / "next"),
    ]:
        assert "whether embed.py has adapted them: frozen in" in run_expecting_error(*command)
    run_script("train_slide.py --source A --target T --epochs 1 --data", adapted, *flags)


def test_embed_h5_into_used_directory_replaces_only_its_own_files(run, table, tmp_path):
    inputs = shutil.copytree(
        table.parent, tmp_path / "inputs", ignore=shutil.ignore_patterns("run")
    )
    command = build_embed_command(run, inputs / "bags.csv", tmp_path / "out")
    (inputs / "T3.h5").write_bytes(b"corrupt")
    run_expecting_partial_failure(*command)
    assert len(list((tmp_path / "out").glob("*.h5"))) == 15
    shutil.copy(inputs / "T0.h5", inputs / "T3.h5")
    run_script(*command)
    assert torch.equal(*(read_h5_features(tmp_path / f"out/T{index}.h5") for index in (0, 3)))

    shutil.copy(inputs / "T1.h5", inputs / "T3.h5")
    assert "another run or input" in run_expecting_error(*command)
    run_script(*command, "--target A --overwrite")
    run_script(*command, "--overwrite")
    assert len(list((tmp_path / "out").glob("*.h5"))) == 32
    before = read_directory(inputs)
    assert "never replaced" in run_expecting_error(*command, "--overwrite --out", inputs)
    assert read_directory(inputs) == before


def test_embed_with_misleading_output_name_is_rejected(run, table, tmp_path):
    command = build_embed_command(run, table, tmp_path / "adapted.h5")
    assert "must name a directory" in run_expecting_error(*command)
    assert "must end in .npz" in run_expecting_error(*command, "--format npz")
    assert not list(tmp_path.iterdir())


def test_embed_with_overwrite_keeps_npz_that_user_saved_again(run, table, tmp_path):
    path = tmp_path / "z.npz"
    command = *build_embed_command(run, table, path), "--format npz --overwrite"
    run_script(*command)
    run_script(*command)
    np.savez(path, **dict(np.load(path)))
    content = path.read_bytes()
    assert "never replaced" in run_expecting_error(*command)
    assert path.read_bytes() == content


# ---- Scores --------------------------------------------------------------------------------------


def test_predictions_of_run_end_with_probabilities_of_stored_probe(run, table):
    rows = read_table(run / "predictions.csv")
    assert list(rows[0])[-3:] == ["patient", "frozen_p_no", "frozen_p_yes"]
    probe = load_file(run / "probe.safetensors")
    for row in rows:
        logits = (
            probe["weight"] @ read_h5_features(table.parent / row["path"]).mean(0) + probe["bias"]
        )
        assert float(row["frozen_p_yes"]) == pytest.approx(logits.softmax(0)[1].item(), abs=1e-5)


def test_score_hospital_with_patients_averages_their_probabilities():
    patients = torch.arange(12) // 3
    p = torch.rand(12, 2).double().softmax(1)
    samples = [
        sample._replace(patient=f"P{patient}", label="ab"[patient % 2])
        for sample, patient in zip(make_samples(range(12)), patients)
    ]
    scores = score_hospital(Predictions(samples, p, p.flip(1)), ["a", "b"], "features")
    expected = roc_auc_score([0, 1, 0, 1], p[:, 1].view(4, 3).mean(1))
    assert scores["by_patient"]["auroc"] == pytest.approx(expected)
    assert scores["by_patient"]["frozen"]["auroc"] == pytest.approx(1 - expected)
    samples[0] = samples[0]._replace(label="b")
    assert "by_patient" not in score_hospital(Predictions(samples, p), ["a", "b"], "features")


def test_cross_validate_probe_with_labels_of_no_signal_does_not_memorise_patients():
    patients = torch.arange(400) // 10
    z = torch.randn(40, 200)[patients] + 0.1 * torch.randn(400, 200)
    rows = [s._replace(patient=f"P{p}") for s, p in zip(make_samples(range(400)), patients)]
    y = patients % 2
    (by_patient,) = cross_validate_probe([Domain(rows, z, y)], 2)
    (by_patch,) = cross_validate_probe([Domain(make_samples(range(400)), z, y)], 2)
    assert balanced_accuracy_score(y, by_patient.argmax(1)) < 0.7
    assert balanced_accuracy_score(y, by_patch.argmax(1)) > 0.95
    assert cross_validate_probe([Domain(rows, z, (patients == 0).long())], 2) is None


def test_source_predictions_of_run_give_its_cross_validated_score(run):
    rows = read_table(run / "source_predictions.csv")
    scores = read_json(run / "metrics.json")["hospitals"]["A"]["cross_validated"]
    assert [row["path"] for row in rows] == [f"A{index}.h5" for index in range(16)]
    expected = roc_auc_score([r["label"] == "yes" for r in rows], [float(r["p_yes"]) for r in rows])
    assert scores["auroc"] == pytest.approx(expected)
    assert scores["interval_over"] == "patients"


@pytest.mark.slow
def test_figures_of_labelled_run_draw_roc_of_both_models(run, tmp_path, monkeypatch):
    figures = []
    plot_roc = plots.plot_roc

    def record_figure(*arguments):
        figures.append(plot_roc(*arguments))
        return figures[-1]

    monkeypatch.setattr(plots, "plot_roc", record_figure)
    copied_run = shutil.copytree(run, tmp_path / "run")
    run_script("figures.py", copied_run)
    scores = read_json(run / "metrics.json")["hospitals"]["T"]
    assert (copied_run / "figures/roc.png").exists()
    assert figures[0].axes[0].get_legend_handles_labels()[1] == [
        f"yes, frozen (AUROC {100 * scores['frozen']['auroc']:.1f})",
        f"yes, adapted (AUROC {100 * scores['auroc']:.1f})",
    ]
