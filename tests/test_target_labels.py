"""A few target labels: choosing cases, reading their table, training, and never scoring them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from feature_file_helpers import write_cohort
from helpers import (
    have_same_weights,
    read_json,
    read_table,
    run_expecting_error,
    run_script,
    write_table,
)
from simulation import make_embeddings
from sklearn.metrics import balanced_accuracy_score

from data import InputError, Sample
from inputs import leakage
from inputs.target_labels import read_target_labels
from robust import RobustAdapter
from robust.target_labels import select_label_candidates

COMMAND = "train_da.py --source A --target T --device cpu --steps 20"
SAMPLES = [
    Sample("T/a.h5", "/data/T/a.h5", "T", patient="P1"),
    Sample("T/b.h5", "/data/T/b.h5", "T", patient="P1"),
    Sample("=c.h5", "/data/=c.h5", "T", slide="S3", patient="P2"),
]

# ---- The method ----------------------------------------------------------------------------------


def fit_with_labels(z_t, y_t, indices, gap=4.0, class_count=2):
    """Return an adapter that was given y_t at `indices`, and its accuracy on the other rows."""
    labels = [int(label) if index in indices else None for index, label in enumerate(y_t)]
    adapter = RobustAdapter().fit(*make_embeddings([60] * class_count, gap), z_t, y_target=labels)
    is_other = np.array([label is None for label in labels])
    return adapter, (adapter.predict(z_t) == y_t.numpy())[is_other].mean()


def test_labels_of_both_classes_lift_fallback():
    z_t, y_t = make_embeddings([100, 100], gap=1.8, shift=4.0, seed=1)
    frozen, frozen_accuracy = fit_with_labels(z_t, y_t, [], gap=1.8)
    adapted, accuracy = fit_with_labels(z_t, y_t, range(0, 200, 10), gap=1.8)
    assert not frozen.adapted_
    assert adapted.adapted_
    assert accuracy > frozen_accuracy + 0.15


def test_labels_of_one_class_keep_fallback():
    z_t, y_t = make_embeddings([100, 0], gap=4.0, shift=-3.0, seed=1)
    adapter, _ = fit_with_labels(z_t, y_t, range(20))
    assert not adapter.adapted_
    assert "labels show one class" in adapter.decision_


@pytest.mark.parametrize("gap", [4.0, 8.0])
def test_labels_that_reverse_pseudo_labels_win(gap):
    z_t, y_t = make_embeddings([100, 100], gap, shift=2.0, seed=1)
    _, accuracy = fit_with_labels(z_t, 1 - y_t, range(0, 200, 10), gap)
    assert accuracy > 0.9


def test_labels_that_exchange_two_of_four_classes_win():
    z_t, y_t = make_embeddings([50] * 4, gap=5.0, shift=2.0, seed=1)
    y_t = torch.tensor([0, 2, 1, 3])[y_t]
    _, accuracy = fit_with_labels(z_t, y_t, range(0, 200, 12), gap=5.0, class_count=4)
    assert accuracy > 0.9


def test_labels_of_one_class_that_agree_with_teacher_cost_nothing():
    z_t, y_t = make_embeddings([50] * 4, gap=4.0, shift=1.0, seed=1)
    _, expected = fit_with_labels(z_t, y_t, [], class_count=4)
    _, accuracy = fit_with_labels(z_t, y_t, range(10), class_count=4)
    assert accuracy > expected - 0.02


def test_labels_of_one_class_in_two_clusters_win():
    z_t, y_t = make_embeddings([100, 100], gap=4.0, shift=2.0, seed=1)
    _, accuracy = fit_with_labels(z_t, 0 * y_t, range(0, 200, 10))
    assert accuracy > 0.85


@pytest.mark.parametrize(
    "sizes, expected", [((50, 50), [10, 10]), ((97, 3), [17, 3]), ((4, 0), [4])]
)
def test_select_label_candidates_at_any_proportions_spreads_evenly(sizes, expected):
    y = torch.arange(2).repeat_interleave(torch.tensor(sizes))
    logits = torch.stack([torch.arange(len(y)), torch.zeros(len(y))], 1)
    indices = select_label_candidates(torch.eye(2)[y], logits)
    assert len(set(indices)) == len(indices)
    assert y[indices].bincount().tolist() == expected
    gaps = np.diff(sorted(index for index in indices if y[index] == 0))
    assert gaps.max() - gaps.min() <= 1


# ---- The table -----------------------------------------------------------------------------------


def read_labels(directory, text):
    (directory / "labels.csv").write_text(text)
    return read_target_labels([directory / "labels.csv"], SAMPLES, ["no", "+yes"], "features")


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nT/a.h5,no\nT/b.h5,NO\n'=c.h5,'+yes\n",
        "Title\n\nLabel;Path\nno;/data/T/a.h5\nno;T/b.h5\n;T/a.h5\n+yes;=c.h5\nNA;unknown\n",
        "Patient ID\tlabel\np1\tno\nP2\t+yes\n",
        "slide_id,patient,label\na,P1,no\nb,,no\ns3,P2,+yes\n",
    ],
)
def test_read_target_labels_by_each_key_gives_same_labels(text, tmp_path):
    assert read_labels(tmp_path, text) == {"/data/T/a.h5": 0, "/data/T/b.h5": 0, "/data/=c.h5": 1}


@pytest.mark.parametrize(
    "text, message",
    [
        ("path,label\nT/z.h5,no\n", "line 2: the target has no path 'T/z.h5'"),
        ("path,label\nT/a.h5,maybe\n", "line 2: unknown class 'maybe'"),
        ("path,patient,label\nT/a.h5,,no\n,P1,+yes\n", "line 3: T/a.h5 has two labels"),
        ("path,label\n,no\n", "has no path, slide or patient"),
        ("name,label\na,no\n", "label and path or slide or patient"),
    ],
)
def test_read_target_labels_with_bad_row_names_it(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_labels(tmp_path, text)


# ---- The commands --------------------------------------------------------------------------------


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """A cohort in which each of the target's patients has two slides."""
    path = write_cohort(tmp_path_factory.mktemp("cohort"))
    rows = read_table(path)
    for index, row in enumerate(rows):
        row["patient"] = f"{row['hospital']}-{index // 4}-{row['label']}"
    return write_table(path, [row.values() for row in rows], rows[0])


@pytest.fixture(scope="module")
def labelled_run(table):
    """A run that was given the labels of T0.h5 and T1.h5, whose patients also have T2 and T3."""
    write_table(table.parent / "labels.csv", [["T0.h5", "no"], ["T1.h5", "yes"]], ["path", "label"])
    flags = "--target-labels", table.parent / "labels.csv", "--out", table.parent / "run"
    run_script(COMMAND, "--data", table, *flags)
    return table.parent / "run"


def assert_labelled_patients_are_not_scored(directory):
    rows = read_table(directory / "predictions.csv")
    scores = read_json(directory / "metrics.json")["hospitals"]["T"]
    assert [row["path"] for row in rows if not row["label"]] == [f"T{i}.h5" for i in range(4)]
    assert (scores["n"], scores["labelled"], scores["frozen"]["labelled"]) == (16, 12, 12)
    assert (scores["unscored"], scores["by_patient"]["n"]) == (4, 6)
    labels, predictions = ([row[key] for row in rows[4:]] for key in ("label", "prediction"))
    assert scores["balanced_accuracy"] == pytest.approx(
        balanced_accuracy_score(labels, predictions)
    )


def test_every_command_after_target_labels_leaves_their_patients_unscored(
    labelled_run, table, tmp_path
):
    assert_labelled_patients_are_not_scored(labelled_run)
    flags = "--device cpu --target T --data", table
    run_script(
        "train_slide.py --source A --epochs 1 --run",
        labelled_run,
        *flags,
        "--out",
        tmp_path / "slide",
    )
    assert_labelled_patients_are_not_scored(tmp_path / "slide")
    assert not read_table(tmp_path / "slide/frozen/predictions.csv")[0]["label"]
    for index, run in enumerate([labelled_run, tmp_path / "slide"]):
        run_script("eval.py", run, *flags, "--out", tmp_path / f"eval{index}")
        assert_labelled_patients_are_not_scored(tmp_path / f"eval{index}")


def test_train_da_with_other_labels_in_data_trains_same_weights(labelled_run, table, tmp_path):
    rows = read_table(table)
    for row in rows:
        row["label"] = "yes" if row["hospital"] == "T" else row["label"]
    changed_table = write_table(table.parent / "changed.csv", [r.values() for r in rows], rows[0])
    flags = "--target-labels", table.parent / "labels.csv", "--out", tmp_path
    run_script(COMMAND, "--data", changed_table, *flags)
    assert have_same_weights(tmp_path, labelled_run)
    candidates = read_table(tmp_path / "label_candidates.csv")
    assert candidates == read_table(labelled_run / "label_candidates.csv")
    patients = {row["path"]: row["patient"] for row in rows}
    expected = {patients[f"T{index}.h5"] for index in range(4, 16)}
    assert sorted(patients[row["path"]] for row in candidates) == sorted(expected)


def test_train_da_with_candidates_filled_in_place_keeps_that_file(
    trained_run_directory, patches, fast_training_args, tmp_path
):
    run = shutil.copytree(trained_run_directory, tmp_path / "run")
    path = run / "label_candidates.csv"
    candidates = read_table(path)
    classes = {row["path"]: row["label"] for row in read_table(run / "predictions.csv")}
    assert len(candidates) == 20
    assert not any(row["label"] for row in candidates)
    rows = [
        [row["path"], classes[row["path"]] if i < 6 else ""] for i, row in enumerate(candidates)
    ]
    content = write_table(path, rows, ["path", "label"]).read_bytes()

    command = "train_da.py --source A --target B --data", patches, *fast_training_args
    command += "--target-labels", path, "--out", run
    assert "differs in target_labels" in run_expecting_error(*command)
    assert "6 are not scored" in run_script(*command, "--overwrite")
    assert path.read_bytes() == content
    assert not have_same_weights(run, trained_run_directory)
    assert "already finished" in run_script(*command)


@pytest.mark.parametrize("flag", ["--recipe paper", "--adapter none", "--lam 0"])
def test_train_da_with_labels_that_nothing_would_use_is_rejected(flag):
    message = run_expecting_error("train_da.py --source A --target T --target-labels a.csv", flag)
    assert "cannot be combined with --target-labels" in message


def test_adapted_files_of_labelled_patients_stay_unscored(labelled_run, table, tmp_path):
    flags = "--run", labelled_run, "--data", table, "--out", tmp_path
    run_script("embed.py --format h5 --target A T", *flags)
    flags = "--data", Path(shutil.copy(table, tmp_path)), "--out", tmp_path / "slide"
    run_script("train_slide.py --source A --target T --epochs 1", *flags)
    assert read_json(tmp_path / "slide/metrics.json")["hospitals"]["T"]["unscored"] == 4


def test_find_unscored_files_with_generic_slide_id_matches_within_hospital():
    labelled = Sample("a", "a", "T", slide="test_001", digest="1")
    record = leakage.record_target_labels([labelled], ["a"], "patches")
    others = [
        Sample("b", "b", "T", slide="test_001", digest="2"),
        Sample("c", "c", "T", slide="test_002", digest="3"),
        Sample("d", "d", "U", slide="test_001", digest="4"),
    ]
    assert leakage.find_unscored_files(record, others, "patches") == {"b"}
