"""Runs and studies that earlier releases wrote. stored_runs/generate.py describes the archives.

If a test here fails, change the product and not the archives.
"""

import hashlib
import json
import os
import re
import shutil
import tarfile
from pathlib import Path

import numpy as np
import openslide
import pytest
import timm
import torch
from helpers import (
    compute_relative_error,
    have_same_weights,
    read_directory,
    read_json,
    read_probabilities,
    read_table,
    run_expecting_error,
    run_script,
    write_table,
)
from PIL import Image
from safetensors.torch import load_file

ARCHIVE_DIRECTORY = Path(__file__).parent / "stored_runs"
WEIGHTS_FLAG = "--weights encoder/model.safetensors"  # the stored path does not exist
PAPER_FLAGS = "--recipe paper --lam-schedule constant --precision fp32"

LORA_RUNS = [
    "format_1/lora",
    "format_1/dg",
    "format_1/robust",
    "format_2/lora",
    "format_2/dg",
    "format_2/robust",
]
PATCH_RUNS = [*LORA_RUNS, "format_1/head", "format_2/head"]
FEATURE_RUN = "format_2/features"
PAPER_RUNS = [run for run in [*PATCH_RUNS, FEATURE_RUN] if not run.endswith("robust")]
SLIDE_RUNS = ["format_1/slide", "format_2/slide"]
STUDIES = ["format_1/study", "format_2/study"]
ALL_RUNS = [*PATCH_RUNS, FEATURE_RUN, *SLIDE_RUNS]
FORMAT_1_OUTPUTS = [name for name in [*ALL_RUNS, *STUDIES] if name.startswith("format_1")]
UNTRACKED_NAMES = [
    "notes.txt",
    "figures/notes.png",
    "frozen/notes.csv",
    "pictures/notes.jpg",
    "records/notes.json",
    "tables/notes.csv",
    "adapters/notes.safetensors",
]


@pytest.fixture(scope="module")
def extracted_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stored_runs")
    for path in ARCHIVE_DIRECTORY.glob("*.tar.xz"):
        with tarfile.open(path) as archive:
            archive.extractall(directory, filter="data")
    return directory


@pytest.fixture(autouse=True)
def enter_archive_copy(extracted_directory, tmp_path, monkeypatch):
    """Make a copy of the archives' content the working directory: the commands are relative."""
    monkeypatch.chdir(shutil.copytree(extracted_directory, tmp_path / "copy"))


def read_command(output):
    """The command that wrote `output`, without its --out."""
    return read_json(Path(output).with_name("commands.json"))[Path(output).name]


def get_input_flags(run):
    """The flags that say where the run's data and base weights now are."""
    if run == FEATURE_RUN:
        return "--data bags/bags.csv"
    location = "slides/slides.csv" if run in SLIDE_RUNS else "patches"
    return f"--data {location} {WEIGHTS_FLAG}"


def read_results(output):
    """The bytes of each file but the manifest, which any command may write or reorder."""
    files = read_directory(Path(output))
    return {name: content for name, content in files.items() if not name.startswith(".pfm-lmmd-")}


def read_records(study):
    """The bytes of each record, by (protocol, method)."""
    records = {}
    for path in Path(study).glob("records/*.json"):
        record = read_json(path)
        records[record["protocol"], record["method"]] = path.read_bytes()
    return records


def assert_stored_probabilities(actual, run):
    assert compute_relative_error(actual, read_probabilities(Path(run))) < 1e-5


def assert_stored_weights(directory, run):
    """To a tolerance, since CPUs round differently.

    A head's last two biases are compared only through the predictions. In the first step g is zero
    and LMMD ignores a shift, so the gradient of f.fc2.bias is rounding error, which Adam scales up
    to a full step. g.bias then compensates for it.
    """
    actual = load_file(Path(directory, "adapter.safetensors"))
    expected = load_file(Path(run, "adapter.safetensors"))
    assert actual.keys() == expected.keys()
    skipped_names = {"f.fc2.bias", "g.bias"} if "f.fc2.bias" in expected else set()
    for name in expected.keys() - skipped_names:
        assert compute_relative_error(actual[name], expected[name]) < 1e-3, name
    difference = read_probabilities(Path(directory)) - read_probabilities(Path(run))
    assert difference.abs().max() < 2e-4


def classify_embeddings(z, weight, bias):
    return (z @ weight.T + bias).softmax(1)


def relocate_feature_cache(run):
    """Rename each slide's cache directory for the slide's present path and modification time.

    This is the formula of both formats. The names of the files inside do not change.
    """
    feature_version = read_json(Path(run, "config.json"))["format"]
    mpp = 2.0
    microns = 128
    for path in Path("slides").glob("*.tiff"):
        with openslide.OpenSlide(path) as slide:
            quickhash = slide.properties["openslide.quickhash-1"]
        stat = path.stat()
        file_id = [os.path.realpath(path), stat.st_size, stat.st_mtime_ns, quickhash]
        key = json.dumps([feature_version, file_id, mpp, microns])
        digest = hashlib.sha256(key.encode()).hexdigest()[:20]
        (directory,) = Path(run).glob(f"features/{path.stem}-*")
        directory.rename(directory.with_name(f"{path.stem}-{digest}"))


def test_archives_as_committed_hold_no_machine_paths():
    files = read_directory(Path.cwd())
    assert files
    for name, content in files.items():
        for prefix in (b"/work/", b"/tmp/", b"/home/", b"/root/", b"/Users/"):
            assert prefix not in content, name


# ---- Reading a run -------------------------------------------------------------------------------


@pytest.mark.parametrize("run", ALL_RUNS)
def test_eval_with_stored_run_gives_stored_predictions(run):
    run_script("eval.py", run, get_input_flags(run), "--device cpu --target B --out new")
    assert_stored_probabilities(read_probabilities(Path("new")), run)
    if run.startswith("format_2"):  # format 1 did not store the frozen model
        actual = read_table("new/predictions.csv")
        expected = read_table(f"{run}/predictions.csv")
        for column in ("path", "prediction", "frozen_prediction"):
            assert [row[column] for row in actual] == [row[column] for row in expected]


@pytest.mark.parametrize("run", ALL_RUNS)
def test_eval_with_stored_run_reports_source_as_source(run):
    stdout = run_script("eval.py", run, get_input_flags(run), "--device cpu --target A B --out new")
    assert "A (source, trained on" in stdout
    assert "B (target" in stdout


@pytest.mark.parametrize("run", [*PATCH_RUNS, FEATURE_RUN])
def test_embed_with_stored_run_gives_embeddings_of_stored_predictions(run):
    run_script("embed.py --run", run, get_input_flags(run), "--device cpu --target B --out z.npz")
    with np.load("z.npz") as arrays:
        z = torch.from_numpy(arrays["z"])
    state = load_file(f"{run}/adapter.safetensors")
    assert_stored_probabilities(classify_embeddings(z, state["g.weight"], state["g.bias"]), run)


@torch.no_grad()
@pytest.mark.parametrize("run", LORA_RUNS)
def test_export_with_stored_run_gives_stored_predictions_in_timm(run):
    run_script("export.py", run, WEIGHTS_FLAG)
    config = read_json(Path(run, "merged/config.json"))
    model = timm.create_model(config["architecture"], **config["model_args"]).eval()
    model.load_state_dict(load_file(f"{run}/merged/model.safetensors"))
    pixels = np.stack([Image.open(row["path"]) for row in read_table(f"{run}/predictions.csv")])
    z = model((torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255 - 0.7) / 0.2)
    classifier = load_file(f"{run}/merged/classifier.safetensors")
    assert_stored_probabilities(classify_embeddings(z, **classifier), run)


@pytest.mark.slow
@pytest.mark.parametrize("run", ALL_RUNS)
def test_figures_with_stored_run_adds_only_figures(run):
    before = read_results(run)
    run_script("figures.py", run, get_input_flags(run), "--device cpu")
    after = read_results(run)
    assert after.items() >= before.items()
    stems = ["curves", "roc"] if run in SLIDE_RUNS else ["curves", "roc", "tsne", "robustness"]
    assert after.keys() - before.keys() == {f"figures/{stem}.png" for stem in stems}


@pytest.mark.slow
@pytest.mark.parametrize("run", [*PATCH_RUNS, FEATURE_RUN])
def test_train_slide_with_stored_run_trains_on_its_adapter(run):
    input_flags = get_input_flags(FEATURE_RUN if run == FEATURE_RUN else SLIDE_RUNS[0])
    command = "train_slide.py --source A --target B --epochs 1 --device cpu --out new"
    run_script(command, "--run", run, input_flags)
    assert read_json(Path("new/metrics.json"))["hospitals"]["B"]["n"] == 4
    assert have_same_weights(Path("new"), Path(run))
    adapted_mean = load_file("new/abmil.safetensors")["f.mean"]
    frozen_mean = load_file("new/frozen/abmil.safetensors")["f.mean"]
    assert not torch.equal(adapted_mean, frozen_mean)


# ---- A slide run's features ----------------------------------------------------------------------


@pytest.mark.parametrize("run", SLIDE_RUNS)
def test_eval_with_stored_feature_cache_embeds_no_slide(run):
    relocate_feature_cache(run)
    before = read_results(run)
    flags = f"--device cpu --target B --features {run}/features --out new"
    assert "4 slides stored, 0 to do" in run_script("eval.py", run, get_input_flags(run), flags)
    assert_stored_probabilities(read_probabilities(Path("new")), run)
    assert read_results(run) == before


@pytest.mark.parametrize("run", SLIDE_RUNS)
def test_train_slide_with_stored_bags_accepts_them_as_feature_files(run):
    rows = []
    for row in read_table("slides/slides.csv"):
        bag_paths = Path(run).glob(f"features/{Path(row['path']).stem}-*/*.safetensors")
        rows.append([min(bag_paths), row["hospital"], row["label"]])  # of the same adapter in each
    table = write_table("stored_bags.csv", rows)
    command = "train_slide.py --source A --target B --epochs 1 --device cpu --out new"
    run_script(command, "--data", table)
    scores = read_json(Path("new/metrics.json"))["hospitals"]["B"]
    assert scores["n"] == 4
    assert "shared_slides" not in scores  # although all bags have the same file name


# ---- Reading a study -----------------------------------------------------------------------------


@pytest.mark.parametrize("study", STUDIES)
def test_tables_with_stored_study_rewrites_same_scores(study):
    directory = Path(study, "tables")
    expected = read_directory(directory)
    run_script("tables.py", study)
    assert read_directory(directory) == expected
    for path in directory.iterdir():
        assert path.stat().st_mtime > 0  # it is 0 in the archive


@pytest.mark.slow
@pytest.mark.parametrize("study", STUDIES)
def test_figures_with_stored_study_rewrites_every_figure(study):
    expected_names = read_results(study).keys()
    run_script("figures.py", study)
    assert read_results(study).keys() == expected_names
    for path in Path(study, "figures").iterdir():
        assert path.stat().st_mtime > 0  # it is 0 in the archive


# ---- Training again ------------------------------------------------------------------------------


@pytest.mark.parametrize("run", PAPER_RUNS)
def test_paper_recipe_with_constant_schedule_trains_stored_weights(run):
    run_script(read_command(run), PAPER_FLAGS, "--out new")
    assert_stored_weights("new", run)


# ---- Resuming format 2 ---------------------------------------------------------------------------


@pytest.mark.parametrize("run", ["format_2/robust", "format_2/slide"])
def test_resume_with_finished_robust_or_slide_run_reports_it_finished(run):
    predictions = Path(run, "predictions.csv")
    assert "already finished" in run_script(read_command(run), "--out", run)
    assert predictions.stat().st_mtime == 0


@pytest.mark.parametrize("run", ["format_2/lora", "format_2/head", "format_2/dg", FEATURE_RUN])
def test_resume_with_finished_paper_run_requires_constant_schedule(run):
    command = read_command(run), "--out", run
    assert "pass --lam-schedule constant" in run_expecting_error(*command)
    assert "already finished" in run_script(*command, "--lam-schedule constant")


def test_resume_with_unfinished_paper_run_requires_constant_schedule():
    run = "format_2/unfinished_paper"
    command = read_command(run), "--out", run
    before = read_results(run)
    assert "pass --lam-schedule constant" in run_expecting_error(*command)
    assert read_results(run) == before
    assert "Resuming after epoch 1" in run_script(*command, "--lam-schedule constant")
    assert_stored_weights(run, "format_2/lora")


@pytest.mark.slow
def test_resume_with_unfinished_robust_run_requires_overwrite():
    run = "format_2/unfinished_robust"
    command = read_command(run)
    before = read_results(run)
    assert "differs in the robust recipe" in run_expecting_error(command, "--out", run)
    assert read_results(run) == before
    assert "Resuming" not in run_script(command, "--overwrite --out", run)
    run_script(command, "--out new")
    assert have_same_weights(Path(run), Path("new"))


@pytest.mark.parametrize(
    ("schedule", "differences"),
    [("constant", "steps, the robust recipe"), ("ramp", "lam_schedule, steps, the robust recipe")],
)
def test_reproduce_with_format_2_study_raises_and_adds_no_record(schedule, differences):
    study = "format_2/study"
    before = read_results(study)
    command = read_command(study), "--seeds 1 --lam-schedule", schedule  # only new records
    assert f"differs in {differences}" in run_expecting_error(*command, "--out", study)
    assert read_results(study) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("schedule", "valid_methods"),
    [("constant", {"source-only", "head", "lmmd"}), ("ramp", {"source-only"})],
)
def test_reproduce_overwriting_format_2_study_deletes_only_stale_records(schedule, valid_methods):
    study = "format_2/study"
    before = read_records(study)
    command = read_command(study), "--lam-schedule", schedule, "--out", study
    one_method = re.sub("--methods .* --pairs", "--methods source-only --pairs", command[0])
    assert "2 stored, 0 to make" in run_script(one_method, *command[1:], "--overwrite")
    expected = {}
    for protocol in ("da", "dg"):
        expected |= {(protocol, method): before[protocol, method] for method in valid_methods}
    assert read_records(study) == expected
    adapter_methods = {path.name.split("_")[1] for path in Path(study).glob("adapters/*")}
    assert adapter_methods == valid_methods & {"lmmd"}

    # The remaining records stay valid for the whole command, without --overwrite.
    counts = f"{len(expected)} stored, {len(before) - len(expected)} to make"
    assert counts in run_script(*command, "--dry-run")


# ---- Format 1 cannot be resumed ------------------------------------------------------------------


@pytest.mark.parametrize("output", FORMAT_1_OUTPUTS)
def test_resume_with_format_1_output_raises_and_changes_no_result(output):
    before = read_results(output)
    assert "differs in format" in run_expecting_error(read_command(output), "--out", output)
    assert read_results(output) == before


@pytest.mark.parametrize("run", ["format_1/lora", "format_1/slide"])
def test_overwrite_with_format_1_run_raises_and_changes_no_result(run):
    before = read_results(run)
    assert "differs in format" in run_expecting_error(read_command(run), "--overwrite --out", run)
    assert read_results(run) == before


@pytest.mark.slow
def test_overwrite_with_format_1_study_replaces_only_its_own_files():
    output = "format_1/study"
    stored_names = [name for name in read_results(output) if not name.startswith("features/")]
    user_paths = [Path(output, name) for name in UNTRACKED_NAMES]
    for path in user_paths:
        path.parent.mkdir(exist_ok=True)
        path.write_text("user data")

    run_script(read_command(output), "--overwrite --out", output)
    assert read_json(Path(output, "config.json"))["format"] == 2
    for path in user_paths:
        assert path.read_text() == "user data"
    for name in stored_names:
        path = Path(output, name)
        assert not path.exists() or path.stat().st_mtime > 0, name  # it is 0 in the archive
