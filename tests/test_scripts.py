"""The patch-level scripts and the launcher, as users call them."""

import contextlib
import random
import re
import runpy
import shutil
import sys
from unittest import mock

import numpy as np
import pytest
import timm
import torch
from data_helpers import truncate_file, write_table_with_ids
from helpers import (
    ROOT,
    compute_relative_error,
    have_same_weights,
    read_json,
    read_log,
    read_probabilities,
    read_table,
    run_expecting_error,
    run_python,
    run_script,
    write_encoder,
    write_table,
)
from PIL import Image
from safetensors.torch import load_file
from script_helpers import (
    LEAF_PROGRAMS,
    REQUIRED_ARGUMENTS,
    ROBUST_PROGRAM,
    run_with_copied_modules,
    run_without_torch,
)

import cli
import vit
from inputs import demo


@pytest.fixture
def train_command(patches, fast_training_args):
    """The command that made `trained_run_directory`, without --out."""
    return ("train_da.py --source A --target B --data", patches, *fast_training_args)


# ---- Training ------------------------------------------------------------------------------------


def test_train_da_finished_run_holds_documented_files(trained_run_directory):
    assert {path.name for path in trained_run_directory.iterdir()} == {
        "config.json",
        "adapter.safetensors",
        "log.jsonl",
        "predictions.csv",
        "metrics.json",
        "probe.safetensors",
        "trained_on.json",
        "source_predictions.csv",
        "label_candidates.csv",
        ".pfm-lmmd-run",
    }


def test_train_da_predictions_table_agrees_with_metrics(trained_run_directory):
    rows = read_table(trained_run_directory / "predictions.csv")
    assert list(rows[0]) == [
        "path",
        "hospital",
        "label",
        "prediction",
        "p_normal",
        "p_stroma",
        "p_tumour",
        "frozen_prediction",
        "frozen_p_normal",
        "frozen_p_stroma",
        "frozen_p_tumour",
    ]
    accuracy = np.mean([row["label"] == row["prediction"] for row in rows])
    scores = read_json(trained_run_directory / "metrics.json")["hospitals"]["B"]
    assert scores["balanced_accuracy"] == pytest.approx(accuracy)


def test_train_da_log_holds_loss_terms_of_each_epoch(trained_run_directory):
    log = read_log(trained_run_directory)
    assert [entry["epoch"] for entry in log] == [1, 2]
    first, second = log
    assert second["ce"] < first["ce"]
    assert first["loss"] == pytest.approx(first["ce"] + 1.5 * (first["lmmd"] + first["target_ce"]))
    assert len(first["target_shares"]) == 3


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--recipe paper", "--recipe robust", "--adapter head"])
def test_train_da_with_changed_target_labels_gives_same_weights(
    flags, patches, fast_training_args, tmp_path
):
    rng = random.Random(0)
    rows = read_table(patches / "patches.csv")
    target_labels = [row["label"] for row in rows if row["hospital"] == "B"]
    rng.shuffle(target_labels)
    tables = {"true": [], "shuffled": [], "removed": []}
    for row in rows:
        cells = [patches / row["path"], row["hospital"]]
        is_target = row["hospital"] == "B"
        tables["true"].append([*cells, row["label"]])
        tables["shuffled"].append([*cells, target_labels.pop() if is_target else row["label"]])
        tables["removed"].append([*cells, "" if is_target else row["label"]])
    rng.shuffle(tables["removed"])

    command = ("train_da.py", *fast_training_args, flags)
    for name, table_rows in tables.items():
        table = write_table(tmp_path / f"{name}.csv", table_rows)
        run_script(*command, "--source A --target B --data", table, "--out", tmp_path / name)

    # The same patches under other names, without class directories.
    flat_target = tmp_path / "B"
    flat_target.mkdir()
    target_files = sorted(patches.glob("B/*/*"))
    rng.shuffle(target_files)
    for index, file in enumerate(target_files):
        shutil.copy(file, flat_target / f"{index}.png")
    hospital_args = ("--source", patches / "A", "--target", flat_target)
    run_script(*command, *hospital_args, "--out", tmp_path / "flat")

    for name in ("shuffled", "removed", "flat"):
        assert have_same_weights(tmp_path / "true", tmp_path / name), name


@pytest.mark.slow
def test_train_da_repeated_gives_same_weights_only_for_same_seed(
    trained_run_directory, train_command, tmp_path
):
    run_script(*train_command, "--out", tmp_path / "same_seed")
    run_script(*train_command, "--seed 1 --out", tmp_path / "other_seed")
    assert have_same_weights(trained_run_directory, tmp_path / "same_seed")
    assert not have_same_weights(trained_run_directory, tmp_path / "other_seed")


def test_train_da_with_small_memory_budgets_gives_same_probabilities(
    trained_run_directory, train_command, tmp_path
):
    run_script(*train_command, "--cache-gb 0.00003 --activation-gb 0 --out", tmp_path)
    expected = read_probabilities(trained_run_directory)
    assert compute_relative_error(read_probabilities(tmp_path), expected) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "train_da.py --source A C",
        "train_da.py --source A C --recipe robust --adapter head",
        "train_da.py --source A --adapter none",
        "train_da.py --source A --lam 0",
        "train_da.py --source A --recipe paper",
        "train_dg.py --source A C",
        "train_dg.py --source A C --recipe paper --adapter head",
    ],
)
def test_training_of_each_kind_learns_and_reloads_to_same_predictions(
    command, patches, fast_training_args, tmp_path
):
    run_directory = tmp_path / "run"
    eval_directory = tmp_path / "eval"
    target_args = ("--target B --data", patches)
    stdout = run_script(
        command, *target_args, *fast_training_args, "--epochs 4 --lr 0.01 --out", run_directory
    )
    assert "on cpu in float32" in stdout
    assert "balanced accuracy" in stdout

    run_script("eval.py", run_directory, "--device cpu", *target_args, "--out", eval_directory)
    expected = read_probabilities(run_directory)
    assert compute_relative_error(read_probabilities(eval_directory), expected) < 1e-5
    run_scores = read_json(run_directory / "metrics.json")["hospitals"]
    eval_scores = read_json(eval_directory / "metrics.json")["hospitals"]
    assert run_scores["A"]["balanced_accuracy"] > 0.85
    assert eval_scores["B"]["frozen"]["confusion"] == run_scores["B"]["frozen"]["confusion"]
    for key in ("confusion", "interval", "gain_interval"):
        assert eval_scores["B"][key] == run_scores["B"][key], key


def test_train_dg_with_and_without_target_gives_same_weights(patches, encoder, tmp_path):
    command = ("train_dg.py --source A C --epochs 1 --device cpu --data", patches)
    stdout = run_script(*command, "--model", encoder, "--target B --out", tmp_path / "with")
    assert "48 rows per step from each of 2 hospitals" in stdout
    run_script(*command, "--model", encoder, "--out", tmp_path / "without")
    assert have_same_weights(tmp_path / "with", tmp_path / "without")


@pytest.mark.slow
def test_log_scale_equals_ratio_of_embedding_deviations(train_command, patches, tmp_path):
    flags_by_run = {
        "untrained": "--lr 0 --lr-lora 0",
        "head": "--lr 0 --adapter head",
        "constant": "--lam-schedule constant --lr-lora 0.01 --epochs 8",
    }
    scales = {}
    for name, flags in flags_by_run.items():
        run_script(*train_command, "--recipe paper", flags, "--out", tmp_path / name)
        scales[name] = read_log(tmp_path / name)[-1]["scale"]
    assert scales["untrained"] == pytest.approx(1, abs=1e-4)
    assert scales["head"] == pytest.approx(1, abs=1e-4)
    assert scales["constant"] < 0.8

    deviations = {}
    for name in ("constant", "untrained"):
        path = tmp_path / f"{name}.npz"
        run_script("embed.py --target A B --data", patches, "--run", tmp_path / name, "--out", path)
        deviations[name] = np.load(path)["z"].var(0).mean() ** 0.5
    expected = deviations["constant"] / deviations["untrained"]
    assert scales["constant"] == pytest.approx(expected, rel=0.1)


def test_lam_schedule_ramp_with_robust_recipe_is_rejected():
    message = run_expecting_error("train_da.py --source h1 --target h2 --lam-schedule ramp")
    assert "needs --recipe paper" in message


# ---- The demo ------------------------------------------------------------------------------------


def test_demo_results_are_marked_as_simulated(encoder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(demo, "PATCHES_PER_CLASS", 6)
    command = "train_da.py --source h1 --target h2 --img-size 32 --epochs 1 --model"
    assert "simulated" in run_script(command, encoder)
    assert read_json(tmp_path / "runs/da_h1_to_h2/metrics.json")["simulated"]
    assert "simulated" in run_script("eval.py runs/da_h1_to_h2 --target h3")


def test_demo_with_mistyped_or_existing_hospital_is_not_started(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "not a directory" in run_expecting_error("train_da.py --source h1 --target h22")
    (tmp_path / "h1").mkdir()
    assert "not a directory" in run_expecting_error("train_da.py --source h1 --target h2")


# ---- Applying a run ------------------------------------------------------------------------------


def test_eval_of_unlabelled_patches_gives_predictions_without_scores(
    trained_run_directory, patches, tmp_path
):
    target = patches / "C" / "tumour"
    stdout = run_script("eval.py", trained_run_directory, "--target", target, "--out", tmp_path)
    rows = read_table(tmp_path / "predictions.csv")
    assert [row["label"] for row in rows] == [""] * 10
    assert "accuracy" not in stdout


def test_eval_into_existing_evaluation_or_run_is_rejected(trained_run_directory, patches, tmp_path):
    command = ("eval.py", trained_run_directory, "--target")
    run_script(*command, patches / "C" / "tumour", "--out", tmp_path)
    assert "exists" in run_expecting_error(*command, patches / "C", "--out", tmp_path)
    message = run_expecting_error(
        *command, patches / "C", "--overwrite --out", trained_run_directory
    )
    assert "training run" in message


def test_eval_weights_flag_rejects_other_weights_and_accepts_moved_ones(
    trained_run_directory, encoder, patches, tmp_path
):
    output_directory = tmp_path / "out"
    command = ("eval.py", trained_run_directory, "--target B --data", patches)
    command += ("--out", output_directory)
    other_weights = write_encoder(tmp_path / "other", seed=1)
    assert "other base weights" in run_expecting_error(*command, "--weights", other_weights)

    moved_weights = shutil.copy(encoder / "model.safetensors", tmp_path / "moved.safetensors")
    run_script(*command, "--weights", moved_weights)
    expected = read_probabilities(trained_run_directory)
    assert compute_relative_error(read_probabilities(output_directory), expected) < 1e-2


def test_eval_summary_names_bootstrap_unit(trained_run_directory, patches, tmp_path):
    command = ("eval.py", trained_run_directory, "--target C --data")
    assert "bootstrap over patches" in run_script(*command, patches, "--out", tmp_path / "patches")

    output_directory = tmp_path / "slides"
    stdout = run_script(*command, patches / "patches.csv", "--out", output_directory)
    assert "too few slides" in stdout
    assert "interval" not in read_json(output_directory / "metrics.json")["hospitals"]["C"]
    first_row = read_table(output_directory / "predictions.csv")[0]
    assert list(first_row)[-4] == "slide"
    assert first_row["slide"] == "Cnormal0"


@torch.no_grad()
def test_embed_with_adapted_and_frozen_encoder_matches_timm(
    trained_run_directory, encoder, patches, tmp_path
):
    export_directory = tmp_path / "merged"
    run_script("export.py", trained_run_directory, "--out", export_directory)
    command = ("embed.py --device cpu --target B C --data", patches)
    run_script(*command, "--run", trained_run_directory, "--out", tmp_path / "adapted.npz")
    run_script(*command, "--model", encoder, "--out", tmp_path / "frozen.npz")
    adapted = np.load(tmp_path / "adapted.npz")
    frozen = np.load(tmp_path / "frozen.npz")
    assert adapted["hospital"].tolist() == ["B"] * 24 + ["C"] * 30
    assert not np.allclose(adapted["z"], frozen["z"], atol=1e-4)

    for directory, embeddings in ((export_directory, adapted), (encoder, frozen)):
        model = timm.create_model(f"local-dir:{directory}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        x = torch.stack([transform(Image.open(path)) for path in embeddings["path"]])
        expected = model(x)
        assert compute_relative_error(torch.tensor(embeddings["z"]), expected) < 1e-5
        assert compute_relative_error(vit.load(directory)(x), expected) < 1e-5
    exported_weights = load_file(export_directory / "model.safetensors")
    assert exported_weights.keys() == load_file(encoder / "model.safetensors").keys()


def test_export_into_base_weights_directory_is_rejected(trained_run_directory, encoder):
    message = run_expecting_error("export.py", trained_run_directory, "--overwrite --out", encoder)
    assert "base weights" in message


# ---- Validation precedes loading the encoder -----------------------------------------------------


@pytest.fixture
def load_encoder_spy(monkeypatch):
    """Records the calls of `vit.load`, which is what downloads weights."""
    spy = mock.Mock(wraps=vit.load)
    monkeypatch.setattr(vit, "load", spy)
    return spy


@pytest.fixture(scope="module")
def run_with_patient_ids(patches, fast_training_args, tmp_path_factory):
    """A finished run whose source, hospital A, is one patient with the id A."""
    directory = tmp_path_factory.mktemp("patient_ids")
    table = write_table_with_ids(directory / "table.csv", patches)
    command = ("train_da.py --source A --target B --adapter none --data", table)
    run_script(*command, *fast_training_args, "--out", directory / "run")
    return directory / "run"


@pytest.fixture(params=["train_da", "eval"])
def command_without_data(request, run_with_patient_ids, fast_training_args, tmp_path):
    """A command with source A and target B, for each of the two scripts."""
    commands = {
        "train_da": ("train_da.py --source A --adapter none", *fast_training_args),
        "eval": ("eval.py", run_with_patient_ids),
    }
    return (*commands[request.param], "--target B --out", tmp_path / "out")


def test_script_with_valid_input_loads_encoder_once(
    command_without_data, patches, load_encoder_spy
):
    """The control for the next three tests."""
    run_script(*command_without_data, "--data", patches)
    load_encoder_spy.assert_called_once()


def test_script_with_corrupt_patch_fails_before_loading_encoder(
    command_without_data, patches, load_encoder_spy, tmp_path
):
    data_directory = shutil.copytree(patches, tmp_path / "data")
    truncate_file(data_directory / "B/tumour/7.png")
    message = run_expecting_error(*command_without_data, "--data", data_directory)
    assert "cannot read the image" in message
    assert "7.png" in message
    load_encoder_spy.assert_not_called()


def test_script_with_shared_patient_fails_before_loading_encoder(
    command_without_data, patches, load_encoder_spy, tmp_path
):
    table = write_table_with_ids(tmp_path / "table.csv", patches, patient="A")
    assert "patient A" in run_expecting_error(*command_without_data, "--data", table)
    load_encoder_spy.assert_not_called()


def test_script_with_absent_device_fails_before_loading_encoder(
    command_without_data, patches, load_encoder_spy
):
    message = run_expecting_error(*command_without_data, "--device cuda:99 --data", patches)
    assert "--device cuda:99 is not present" in message
    load_encoder_spy.assert_not_called()


# ---- Help and the launcher -----------------------------------------------------------------------


@pytest.mark.parametrize("script", cli.SCRIPTS)
def test_help_of_each_script_states_every_default(script, monkeypatch):
    parsers = []
    monkeypatch.setattr("argparse.ArgumentParser.print_help", lambda self: parsers.append(self))
    with pytest.raises(SystemExit):
        run_script(f"{script}.py --help")
    assert f"python {script}.py" in parsers[0].format_help()
    for action in parsers[0]._actions[1:]:  # the first is --help
        pattern = r"default: |required|this or" if action.option_strings else r"\w"
        assert re.search(pattern, action.help), action.dest


@pytest.mark.slow
@pytest.mark.parametrize("script", cli.SCRIPTS)
def test_launcher_with_help_flag_imports_no_torch(script, tmp_path):
    process = run_without_torch(f"cli.py {script} --help", tmp_path)
    assert process.returncode == 0, process.stderr
    assert f"usage: {script}.py" in process.stdout
    assert f"python {script}.py" in process.stdout  # from the script's docstring


@pytest.mark.slow
@pytest.mark.parametrize("script", cli.SCRIPTS)
def test_launcher_with_mistyped_flag_imports_no_torch(script, tmp_path):
    command = f"cli.py {script} {REQUIRED_ARGUMENTS[script]} --overwirte"
    process = run_without_torch(command, tmp_path)
    assert process.returncode == 2, process.stderr
    assert "unrecognized arguments: --overwirte" in process.stderr


@pytest.mark.slow
@pytest.mark.parametrize("script", cli.OTHER_SCRIPTS)
def test_non_training_script_with_help_flag_imports_no_torch(script, tmp_path):
    process = run_without_torch(f"{script}.py --help", tmp_path)
    assert process.returncode == 0, process.stderr
    assert f"usage: {script}.py" in process.stdout


@pytest.mark.slow
def test_torch_stub_when_imported_stops_process(tmp_path):
    """The control for the previous three tests."""
    assert run_without_torch("lmmd.py", tmp_path).returncode == 3


def test_launcher_scripts_equal_top_level_files_that_print_usage(monkeypatch, capsys):
    scripts = set()
    for path in sorted(set(ROOT.glob("*.py")) - {ROOT / "cli.py"}):
        monkeypatch.setattr(sys, "argv", [path.name, "--help"])
        with contextlib.suppress(SystemExit):
            runpy.run_path(str(path), run_name="__main__")
        if capsys.readouterr().out.startswith("usage:"):
            scripts.add(path.stem)
    assert scripts == set(cli.SCRIPTS)


# ---- Modules that can be copied ------------------------------------------------------------------


def test_top_level_holds_only_leaf_modules_scripts_and_launcher():
    assert {path.stem for path in ROOT.glob("*.py")} == {*LEAF_PROGRAMS, *cli.SCRIPTS, "cli"}


@pytest.mark.slow
@pytest.mark.parametrize("leaf", LEAF_PROGRAMS)
def test_leaf_module_copied_alone_runs(leaf, encoder, patches, tmp_path):
    copy = shutil.copy(ROOT / f"{leaf}.py", tmp_path)
    lines = [
        f"import {leaf}",
        f"ENCODER = {str(encoder)!r}",
        f"PATCHES = {str(patches)!r}",
        LEAF_PROGRAMS[leaf],
        f"print({leaf}.__file__)",
    ]
    stdout = run_with_copied_modules("\n".join(lines), tmp_path)
    assert stdout.splitlines()[-1] == copy


@pytest.mark.slow
def test_robust_package_copied_beside_lmmd_runs(tmp_path):
    shutil.copy(ROOT / "lmmd.py", tmp_path)
    shutil.copytree(ROOT / "robust", tmp_path / "robust")
    stdout = run_with_copied_modules(ROBUST_PROGRAM + "print(loops.__file__)", tmp_path)
    assert stdout.splitlines()[-1] == str(tmp_path / "robust" / "loops.py")


# ---- Benchmarks ----------------------------------------------------------------------------------


@pytest.mark.slow
def test_gpu_benchmark_with_tiny_flag_prints_loss_step_slide_and_memory_tables():
    stdout = run_python("-m", "bench.gpu", "--tiny")
    for title in ("Against Gram", "ms a step", "Patches a second", "Peak GB"):
        assert title in stdout
