"""Other tools' feature files, from reading them to ABMIL on adapted features."""

import pickle
import shutil
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from feature_file_helpers import (
    COHORT_COLUMNS,
    FEATURE_WIDTH,
    apply_stored_head,
    read_h5_features,
    write_cohort,
    write_h5,
)
from helpers import (
    compute_relative_error,
    have_same_weights,
    read_json,
    read_probabilities,
    read_table,
    run_expecting_error,
    run_expecting_partial_failure,
    run_script,
    write_table,
)
from safetensors.torch import load_file, save_file
from vit_helpers import FileCreatingPickle

from abmil import ABMIL
from data import InputError, Sample
from encoders.precomputed_features import PrecomputedFeatures
from inputs import feature_files
from inputs.feature_files import read_feature_file, validate_feature_files

BAG = np.random.default_rng(0).normal(size=(7, 5)).astype(np.float16)
COORDS = np.zeros((7, 2), np.int64)
TRAIN_COMMAND = "train_da.py --source A --target T --device cpu"


@pytest.fixture(scope="module")
def cohort_table(tmp_path_factory):
    return write_cohort(tmp_path_factory.mktemp("cohort"))


@pytest.fixture(scope="module")
def cohort_run(cohort_table):
    """The directory of a finished adaptation from A to T."""
    directory = cohort_table.parent / "run"
    run_script(TRAIN_COMMAND, "--data", cohort_table, "--out", directory)
    return directory


# ---- Reading one file ----------------------------------------------------------------------------

FILE_WRITERS = {
    "trident.h5": lambda path: write_h5(path, encoder="uni_v1", features=BAG, coords=COORDS),
    "trident.pt": lambda path: torch.save(BAG.astype(np.float32), path),
    "clam.h5": lambda path: write_h5(path, features=BAG.astype(np.float32), coords=COORDS),
    "clam.pt": lambda path: torch.save(torch.tensor(BAG), path),
    "stamp.H5": lambda path: write_h5(path, {"extractor": "ctranspath"}, feats=BAG, coords=COORDS),
    "array.npy": lambda path: np.save(path, BAG),
    "tensor.pth": lambda path: torch.save(torch.tensor(BAG), path),
    "batch.h5": lambda path: write_h5(path, features=BAG[None]),
    "dict.pt": lambda path: torch.save({"coords": COORDS, "features": BAG[None]}, path),
    "pfm_lmmd.safetensors": lambda path: save_file({"features": torch.tensor(BAG)}, path),
}
ENCODER_NAMES = {"trident.h5": "uni_v1", "stamp.H5": "ctranspath"}  # the others name no encoder


@pytest.mark.parametrize("filename", FILE_WRITERS)
def test_read_feature_file_for_each_format_gives_same_bag(filename, tmp_path):
    FILE_WRITERS[filename](tmp_path / filename)
    bag, info = read_feature_file(str(tmp_path / filename))
    assert torch.equal(bag, torch.tensor(BAG).float())
    assert info.encoder == ENCODER_NAMES.get(filename, "")


@pytest.mark.parametrize(
    "arrays, expected_message",
    [
        ({"features": np.zeros(0)}, "is empty"),
        ({"features": np.zeros((0, 5))}, "is empty"),
        ({"coords": COORDS}, "coordinates alone"),
        ({"features": np.zeros((2, 3, 5))}, "shape"),
        ({"labels": BAG, "images": BAG}, "name it `features`"),
    ],
)
def test_read_feature_file_without_bag_names_file_and_cause(arrays, expected_message, tmp_path):
    write_h5(tmp_path / "a.h5", **arrays)
    with pytest.raises(InputError, match=f"a.h5.*{expected_message}"):
        read_feature_file(str(tmp_path / "a.h5"))


def test_read_feature_file_with_pickled_code_does_not_execute_it(tmp_path):
    marker_path = tmp_path / "executed"
    payload = FileCreatingPickle(marker_path)
    torch.save(np.array([payload]), tmp_path / "array.pt")
    (tmp_path / "pickle.pt").write_bytes(pickle.dumps(payload, protocol=2))
    for filename in ("array.pt", "pickle.pt"):
        with pytest.raises(InputError, match="no code"):
            read_feature_file(str(tmp_path / filename))
    assert not marker_path.exists()


# ---- Training on feature files -------------------------------------------------------------------


def test_train_da_on_shifted_features_outperforms_frozen_probe(cohort_run):
    scores = read_json(cohort_run / "metrics.json")["hospitals"]["T"]
    assert scores["balanced_accuracy"] > 0.9
    assert scores["frozen"]["balanced_accuracy"] < 0.75
    assert scores["interval_over"] == "patients"
    assert scores["gain_interval"][0] > 0


def test_prediction_for_feature_file_uses_all_its_rows(cohort_table, cohort_run, tmp_path):
    weights = load_file(cohort_run / "adapter.safetensors")
    mean_embeddings = []
    for row in read_table(cohort_run / "predictions.csv"):
        bag = read_h5_features(cohort_table.parent / row["path"])
        mean_embeddings.append(apply_stored_head(cohort_run, bag).mean(0))
    logits = torch.stack(mean_embeddings) @ weights["g.weight"].T + weights["g.bias"]
    expected = logits.softmax(1)
    assert len(expected) == 16

    run_script("eval.py", cohort_run, "--target T --data", cohort_table, "--out", tmp_path)
    for directory in (cohort_run, tmp_path):
        assert compute_relative_error(read_probabilities(directory), expected) < 1e-5


@pytest.mark.slow
def test_train_da_on_features_without_target_labels_gives_same_weights(cohort_run, tmp_path):
    table = write_cohort(tmp_path)
    rows = []
    for row in reversed(read_table(table)):
        if row["hospital"] == "T":
            row["label"] = ""
        rows.append(list(row.values()))
    write_table(table, rows, COHORT_COLUMNS)
    run_script(TRAIN_COMMAND, "--data", table, "--out", tmp_path / "run")
    assert have_same_weights(cohort_run, tmp_path / "run")


def test_train_dg_on_feature_directories_trains_head(cohort_table, tmp_path):
    for row in read_table(cohort_table):
        class_directory = tmp_path / row["hospital"] / row["label"]
        class_directory.mkdir(parents=True, exist_ok=True)
        (class_directory / row["path"]).symlink_to(cohort_table.parent / row["path"])
    command = ("train_dg.py --source A B --target T --device cpu --data", tmp_path)
    assert "adapter head" in run_script(*command, "--out", tmp_path / "run")
    assert read_json(tmp_path / "run/metrics.json")["hospitals"]["B"]["balanced_accuracy"] == 1


def test_list_rows_with_unequal_bags_gives_equal_row_counts(cohort_table):
    samples = [Sample("", str(cohort_table.parent / f"A{index}.h5"), "A") for index in range(3)]
    features = PrecomputedFeatures(validate_feature_files({"A": samples}), torch.device("cpu"))
    row_counts = Counter(row.slide for row in features.list_rows(samples))
    assert list(row_counts.values()) == [256, 256, 256]


@pytest.mark.slow
def test_train_da_without_bag_cache_reads_each_source_file_once(
    cohort_table, cohort_run, tmp_path, monkeypatch
):
    load_content_spy = mock.Mock(wraps=feature_files.load_content)
    monkeypatch.setattr(feature_files, "load_content", load_content_spy)
    monkeypatch.setattr(feature_files, "MAX_CACHED_BYTES", 0)
    run_script(TRAIN_COMMAND, "--data", cohort_table, "--out", tmp_path)

    filenames = [Path(call.args[0]).name for call in load_content_spy.call_args_list]
    read_counts = Counter(filename[0] for filename in filenames)  # by hospital
    assert read_counts["A"] == 1 + 16  # the first file is also read for its width
    assert read_counts["T"] == 2 * 16  # for validation and for prediction
    assert have_same_weights(tmp_path, cohort_run)


@pytest.mark.slow
def test_train_slide_with_head_run_uses_adapted_and_frozen_features(
    cohort_table, cohort_run, tmp_path
):
    command = ("train_slide.py --source A --target T --epochs 3 --device cpu --data", cohort_table)
    run_script(*command, "--run", cohort_run, "--out", tmp_path)
    rows = read_table(tmp_path / "predictions.csv")
    frozen_bags = [read_h5_features(cohort_table.parent / row["path"]) for row in rows]
    adapted_bags = [apply_stored_head(cohort_run, bag) for bag in frozen_bags]
    for directory, bags in ((tmp_path, adapted_bags), (tmp_path / "frozen", frozen_bags)):
        model = ABMIL(FEATURE_WIDTH, 2).eval()
        model.load_state_dict(load_file(directory / "abmil.safetensors"))
        expected = torch.stack([model(bag)[0] for bag in bags]).softmax(1)
        assert compute_relative_error(read_probabilities(directory), expected) < 1e-5

    run_script("eval.py", tmp_path, "--target T --data", cohort_table)
    eval_scores = read_json(tmp_path / "eval_T/metrics.json")["hospitals"]
    assert eval_scores == read_json(tmp_path / "metrics.json")["hospitals"]


# ---- Invalid files -------------------------------------------------------------------------------


@pytest.mark.slow
@pytest.mark.parametrize("script", ["train_da.py", "train_slide.py"])
def test_training_with_excluded_file_reruns_only_when_that_file_alone_changes(script, tmp_path):
    table = write_cohort(tmp_path)
    run_directory = tmp_path / "run"
    command = (script, "--source A --target T --epochs 1 --data", table, "--out", run_directory)
    write_h5(tmp_path / "T3.h5", features=np.full((4, FEATURE_WIDTH), np.nan))
    shutil.copy(tmp_path / "A4.h5", tmp_path / "T4.h5")
    run_expecting_partial_failure(*command)
    metrics = read_json(run_directory / "metrics.json")
    assert "not finite" in metrics["failed"]["T3.h5"]
    assert metrics["hospitals"]["T"]["copies"] == 1
    rows = read_table(run_directory / "predictions.csv")
    assert [row["path"] for row in rows if not row["prediction"]] == ["T3.h5"]

    # No file has changed, so the run is not repeated.
    modification_time = (run_directory / "config.json").stat().st_mtime_ns
    run_expecting_partial_failure(*command)
    assert (run_directory / "config.json").stat().st_mtime_ns == modification_time

    # Every file has changed.
    write_cohort(tmp_path, seed=1)
    assert "differs in data" in run_expecting_error(*command)

    # Only the excluded file differs from the first command's input.
    write_cohort(tmp_path)
    shutil.copy(tmp_path / "A4.h5", tmp_path / "T4.h5")
    assert "n = 16" in run_script(*command)
    assert "already finished" in run_script(*command)

    write_cohort(tmp_path, seed=1)
    assert "differs in data" in run_expecting_error(*command)


def test_eval_with_excluded_file_reruns_only_to_retry_that_file(cohort_run, tmp_path):
    table = write_cohort(tmp_path)
    command = ("eval.py", cohort_run, "--data", table, "--out", tmp_path / "out")
    (tmp_path / "T3.h5").write_text("corrupt")
    run_expecting_partial_failure(*command, "--target T")
    assert "exists" in run_expecting_error(*command, "--target B")
    write_cohort(tmp_path)
    assert "n = 16" in run_script(*command, "--target T")


@pytest.mark.parametrize(
    "content, expected_message",
    [
        ({"features": BAG}, "width: .*5 in T1"),
        ({"features": np.ones((3, FEATURE_WIDTH)), "encoder": "conch"}, "encoder: .*conch in T1"),
    ],
)
def test_feature_validation_with_mixed_widths_or_encoders_fails(
    content, expected_message, cohort_run, tmp_path
):
    table = write_cohort(tmp_path)
    write_h5(tmp_path / "T1.h5", **content)
    path_args = ("--data", table, "--out", tmp_path / "out")
    with pytest.raises(SystemExit, match=expected_message):
        run_script(TRAIN_COMMAND, *path_args)
    with pytest.raises(SystemExit, match=expected_message):
        run_script("eval.py", cohort_run, "--target T", *path_args)


def test_feature_validation_with_slide_in_two_formats_fails(tmp_path):
    table = write_cohort(tmp_path)
    torch.save(read_h5_features(tmp_path / "T1.h5"), tmp_path / "T1.pt")
    rows = [list(row.values()) for row in read_table(table)]
    rows.append(["T1.pt", "T", "yes", ""])
    write_table(table, rows, COHORT_COLUMNS)
    message = run_expecting_error(TRAIN_COMMAND, "--data", table, "--out", tmp_path / "run")
    assert "T1.h5 and T1.pt are one slide" in message


def test_saved_run_with_other_input_kind_is_rejected(
    cohort_table, cohort_run, trained_run_directory, patches, tmp_path
):
    feature_args = ("--target T --data", cohort_table, "--out", tmp_path)
    patch_args = ("--target B --data", patches / "patches.csv", "--out", tmp_path)
    assert "lists features" in run_expecting_error("eval.py", trained_run_directory, *feature_args)
    assert "lists patches" in run_expecting_error("eval.py", cohort_run, *patch_args)
    slide_command = ("train_slide.py --source B --run", trained_run_directory)
    assert "needs slides" in run_expecting_error(*slide_command, *feature_args)
