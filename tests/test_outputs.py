"""A command replaces or deletes only what this product wrote for that output."""

import shutil
import stat

import numpy as np
import pytest
from helpers import read_directory, read_json, run_expecting_error, run_script

import data


@pytest.fixture
def commands(trained_run_directory, patches, fast_training_args):
    """For each kind of output, a command without --out."""
    return {
        "train": ("train_da.py --source A --target B --data", patches, *fast_training_args),
        "eval": ("eval.py", trained_run_directory, "--target C --data", patches),
        "export": ("export.py", trained_run_directory),
    }


@pytest.mark.parametrize(
    "kind, filename",
    [
        ("train", "checkpoint.pt"),
        ("train", "predictions.csv"),
        ("train", "config.json"),
        ("train", "log.jsonl"),
        ("eval", "predictions.csv"),
        ("eval", "metrics.json"),
        ("export", "model.safetensors"),
        ("export", "config.json"),
    ],
)
@pytest.mark.parametrize("content", [b"user data", b"[1]", b'{"format": 1}'])
def test_overwrite_with_conflicting_untracked_file_is_rejected(
    kind, filename, content, commands, tmp_path
):
    (tmp_path / filename).write_bytes(content)
    message = run_expecting_error(*commands[kind], "--overwrite --out", tmp_path)
    assert f"{filename} exists" in message
    assert read_directory(tmp_path) == {filename: content}


@pytest.mark.parametrize("kind", ["train", "eval", "export"])
def test_overwrite_with_other_untracked_files_preserves_them(kind, commands, tmp_path):
    untracked_files = {
        "notes.txt": b"a",
        "figures/user.png": b"b",
        "merged/model.safetensors": b"c",
        ".user.partial": b"d",
    }
    if kind != "train":
        untracked_files["checkpoint.pt"] = b"e"
    for name, content in untracked_files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    for _ in range(2):
        run_script(*commands[kind], "--overwrite --out", tmp_path)

    files = read_directory(tmp_path)
    for name, content in untracked_files.items():
        assert files[name] == content, name
    # The product's files have the same permissions as the user's.
    modes = {stat.S_IMODE((tmp_path / name).stat().st_mode) for name in files}
    assert len(modes) == 1


def test_overwrite_with_modified_file_is_rejected(commands, tmp_path):
    run_script(*commands["eval"], "--out", tmp_path)
    with open(tmp_path / "predictions.csv", "a") as file:
        file.write("a line that the user added\n")
    expected = read_directory(tmp_path)
    message = run_expecting_error(*commands["eval"], "--overwrite --out", tmp_path)
    assert "has changed since" in message
    assert read_directory(tmp_path) == expected


def test_overwrite_of_another_output_kind_is_rejected(commands, tmp_path):
    run_script(*commands["eval"], "--out", tmp_path)
    for kind in ("train", "export"):
        message = run_expecting_error(*commands[kind], "--overwrite --out", tmp_path)
        assert "holds an evaluation" in message


@pytest.mark.slow
def test_overwrite_of_run_deletes_only_its_derived_outputs(
    commands, trained_run_directory, patches, tmp_path
):
    run_directory = shutil.copytree(trained_run_directory, tmp_path / "run")
    run_script("eval.py", run_directory, "--target C --data", patches)
    run_script("export.py", run_directory)
    run_script("figures.py --device cpu", run_directory)
    figure_names = {path.stem for path in run_directory.glob("figures/*.png")}
    assert figure_names == {"curves", "roc", "tsne", "robustness"}
    run_script(*commands["eval"], "--out", run_directory / "eval_of_another_run")
    (run_directory / "eval_C" / "notes.txt").write_text("user data")

    run_script(*commands["train"], "--lam 1 --overwrite --out", run_directory)
    nested_files = [name for name in read_directory(run_directory) if "/" in name]
    remaining_files = {name for name in nested_files if not name.startswith("eval_of_another_run")}
    assert remaining_files == {"eval_C/notes.txt"}
    assert not (run_directory / "merged").exists()
    assert (run_directory / "eval_of_another_run" / "metrics.json").exists()


@pytest.mark.parametrize("relative_path", ["out", "A/out", "runs/1"])
def test_read_dataset_with_output_inside_data_skips_it(
    relative_path, patches, fast_training_args, tmp_path
):
    data_directory = shutil.copytree(patches, tmp_path / "data")
    output_directory = data_directory / relative_path
    kinds = ("patches", "features")
    expected = data.read_dataset(data_directory, kinds)
    command = ("train_da.py --source A --target B --data", data_directory, *fast_training_args)
    run_script(*command, "--out", output_directory)
    (output_directory / "figures").mkdir()
    shutil.copy(data_directory / "A/normal/0.png", output_directory / "figures")
    assert data.read_dataset(data_directory, kinds) == expected
    assert "holds data" in run_expecting_error(*command, "--out", data_directory / "C")


def test_embed_with_overwrite_replaces_only_its_own_file(trained_run_directory, patches, tmp_path):
    command = ("embed.py --run", trained_run_directory, "--target C --data", patches)
    np.savez(tmp_path / "user.npz", z=np.ones(3))
    message = run_expecting_error(*command, "--overwrite --out", tmp_path / "user.npz")
    assert "never replaced" in message

    run_script(*command, "--out", tmp_path / "z.npz")
    assert "--overwrite" in run_expecting_error(*command, "--out", tmp_path / "z.npz")
    run_script(*command, "--overwrite --out", tmp_path / "z.npz")
    assert set(read_directory(tmp_path)) == {"user.npz", "z.npz"}


@pytest.mark.parametrize("content", ["[]", '{"format": "png"}', "{"])
@pytest.mark.parametrize(
    "script, flags", [("eval.py", "--target B"), ("export.py", ""), ("figures.py", "")]
)
def test_script_with_another_tools_config_is_rejected(script, flags, content, tmp_path):
    (tmp_path / "config.json").write_text(content)
    assert "config.json" in run_expecting_error(script, tmp_path, flags)


def test_config_of_new_run_has_format_2(trained_run_directory):
    assert read_json(trained_run_directory / "config.json")["format"] == 2
