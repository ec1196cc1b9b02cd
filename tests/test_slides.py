"""train_slide.py, eval.py and sample_patches.py, from a table of slides to predictions."""

import os
import shutil
from contextlib import contextmanager

import numpy as np
import openslide
import pytest
import tifffile
import torch
from helpers import (
    SHARED,
    build_tiny_timm_model,
    compute_relative_error,
    have_same_weights,
    needs_data,
    read_json,
    read_probabilities,
    read_table,
    run_expecting_error,
    run_expecting_partial_failure,
    run_script,
    run_with_torchrun,
    write_encoder,
    write_table,
)
from PIL import Image
from safetensors.torch import load_file, save_file
from slide_helpers import BACKGROUND_COLOUR, corrupt_tile, make_tissue_image, write_bags, write_tiff

from abmil import ABMIL
from bench.synthetic import write_slide
from slides import bag_file
from slides.content import hash_values

HEADER = ("path", "hospital", "label", "patient", "mpp")
SLIDE_STEMS = ("007", "7", "a.1", "a.2")  # both hospitals have each of them


@pytest.fixture(scope="module")
def slide_table(tmp_path_factory):
    """The path of a table of hospitals A and B, with 4 slides each."""
    root = tmp_path_factory.mktemp("slides")
    rows = []
    for hospital in "AB":
        (root / hospital).mkdir()
        for index, stem in enumerate(SLIDE_STEMS):
            path = f"{hospital}/{stem}.svs"
            image = make_tissue_image(seed=len(rows))
            write_slide(root / path, image, (1024, 768), 0.5, tissue=(720, 720))
            label = ("normal", "tumour")[index % 2]
            rows.append([path, hospital, label, f"{hospital}{stem}", ""])
    return write_table(root / "slides.csv", rows, HEADER)


@pytest.fixture(scope="module")
def slide_run(slide_table, trained_run_directory, tmp_path_factory):
    """The directory of a finished train_slide.py --run, from A to B."""
    directory = tmp_path_factory.mktemp("slide_run")
    run_script(*build_command(slide_table, directory, "--run", trained_run_directory))
    return directory


def build_command(table, output_directory, *flags):
    command = "train_slide.py --source A --target B --epochs 2 --device cpu --precision fp32"
    return command, "--data", table, "--out", output_directory, *flags


def write_extended_table(table, directory, extra_rows):
    """Copy `table` to directory/slides.csv, with absolute paths, and append `extra_rows`."""
    rows = []
    for row in read_table(table):
        row["path"] = table.parent / row["path"]
        rows.append(list(row.values()))
    return write_table(directory / "slides.csv", rows + extra_rows, HEADER)


def list_cached_bags(cache_directory):
    """The modification time of each bag, by relative path."""
    paths = cache_directory.rglob("*.safetensors")
    return {path.relative_to(cache_directory): path.stat().st_mtime_ns for path in paths}


def read_prediction_column(directory, column):
    return [row[column] for row in read_table(directory / "predictions.csv")]


def read_patches_with_openslide(path, coords):
    """The tiny encoder's normalised input (n, 3, 32, 32)."""
    with openslide.OpenSlide(path) as slide:
        regions = [slide.read_region(xy, 0, (256, 256)).convert("RGB") for xy in coords.tolist()]
    pixels = np.stack([region.resize((32, 32), Image.Resampling.BICUBIC) for region in regions])
    return (torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255 - 0.7) / 0.2


def embed_with_timm(encoder_directory, hospital_directory, coords):
    """One bag for each of SLIDE_STEMS."""
    model = build_tiny_timm_model().eval()
    model.load_state_dict(load_file(encoder_directory / "model.safetensors"))
    paths = [hospital_directory / f"{stem}.svs" for stem in SLIDE_STEMS]
    return [model(read_patches_with_openslide(path, coords)) for path in paths]


# ---- Training ------------------------------------------------------------------------------------


@pytest.mark.slow
def test_train_slide_with_run_scores_adapted_and_frozen(slide_run):
    scores = read_json(slide_run / "metrics.json")["hospitals"]["B"]
    assert scores["n"] == 4
    assert scores["frozen"]["n"] == 4


@pytest.mark.slow
def test_train_slide_with_similar_filenames_keeps_slides_distinct(slide_run):
    assert read_prediction_column(slide_run, "path") == [f"B/{stem}.svs" for stem in SLIDE_STEMS]
    bags = [load_file(path)["features"] for path in slide_run.glob("features/*/*.safetensors")]
    assert len({bag.numpy().tobytes() for bag in bags}) == 16
    assert len(list(slide_run.glob("pictures/*_tissue.jpg"))) == 8
    assert len(list(slide_run.glob("pictures/*_attention.jpg"))) == 4


@pytest.mark.slow
def test_train_slide_with_run_gives_each_abmil_its_own_encoders_features(
    slide_table, trained_run_directory, encoder, tmp_path
):
    patch_run = shutil.copytree(trained_run_directory, tmp_path / "run")
    adapter = load_file(patch_run / "adapter.safetensors")
    for name in adapter:
        if name.endswith(".B"):  # so that the adapted features differ greatly from the frozen ones
            adapter[name] = torch.randn_like(adapter[name])
    save_file(adapter, patch_run / "adapter.safetensors")
    output = tmp_path / "out"
    run_script(*build_command(slide_table, output, "--run", patch_run, "--lr 0.003"))
    run_script("export.py", patch_run)

    # All these slides have the same coordinates.
    coords = load_file(next(output.glob("features/*/*.safetensors")))["coords"]
    source_means = []
    encoder_directories = {output / "frozen": encoder, output: patch_run / "merged"}
    for directory, encoder_directory in encoder_directories.items():
        model = ABMIL(48, 2).eval()
        model.load_state_dict(load_file(directory / "abmil.safetensors"))
        source_bags = embed_with_timm(encoder_directory, slide_table.parent / "A", coords)
        source_mean = torch.cat(source_bags).mean(0)
        # PIL's resizing rounds differently from the reader's.
        assert compute_relative_error(model.f.mean, source_mean) < 2e-3
        source_means.append(source_mean)

        target_bags = embed_with_timm(encoder_directory, slide_table.parent / "B", coords)
        expected = torch.stack([model(bag)[0].softmax(0) for bag in target_bags])
        assert compute_relative_error(read_probabilities(directory), expected) < 0.02
    assert compute_relative_error(*source_means) > 0.2


@pytest.mark.slow
def test_train_slide_under_torchrun_matches_one_process(
    slide_table, slide_run, trained_run_directory, tmp_path
):
    run_with_torchrun(*build_command(slide_table, tmp_path, "--run", trained_run_directory))
    expected_bags = list_cached_bags(slide_run / "features")
    assert list_cached_bags(tmp_path / "features").keys() == expected_bags.keys()
    expected = read_probabilities(slide_run)
    torch.testing.assert_close(read_probabilities(tmp_path), expected, rtol=0, atol=1e-5)


@pytest.mark.slow
def test_train_slide_with_12_unbalanced_bags_learns_without_target_labels(tmp_path):
    command = "train_slide.py --source A --target B --device cpu --data"
    run_script(command, write_bags(tmp_path), "--out", tmp_path / "original")
    flipped_table = write_bags(tmp_path, flip_target_labels=True)
    run_script(command, flipped_table, "--out", tmp_path / "flipped")
    scores = read_json(tmp_path / "original/metrics.json")["hospitals"]["B"]
    assert scores["balanced_accuracy"] >= 0.9
    assert have_same_weights(tmp_path / "original", tmp_path / "flipped", "abmil.safetensors")


@pytest.mark.slow
@needs_data
def test_train_slide_with_real_slides_counts_dicom_series_once(slide_table, encoder, tmp_path):
    extra_rows = [
        [SHARED / "slides/CMU-1-Small-Region.svs", "B", "", "", ""],
        [SHARED / "slides/tcga-cr-7395-01a-01-ts1.svs", "B", "", "", 2],
    ]
    for name in ("one", "two"):  # OpenSlide opens every file of a series that is in the directory
        (tmp_path / name).mkdir()
        shutil.copyfile(SHARED / "slides/camelyon_jpeg.dcm", tmp_path / name / "level.dcm")
        # The file is only an overview, at 29 microns per pixel, so mpp overrides that.
        extra_rows.append([f"{name}/level.dcm", "B", "", "", 2])
    table = write_extended_table(slide_table, tmp_path, extra_rows)
    run_script(*build_command(table, tmp_path / "out", "--model", encoder))
    assert len(read_table(tmp_path / "out/predictions.csv")) == 4 + 3


# ---- The feature cache ---------------------------------------------------------------------------


@pytest.mark.slow
def test_feature_cache_with_other_slide_weights_or_patch_settings_adds_bags(
    slide_table, slide_run, encoder, tmp_path
):
    cache_directory = shutil.copytree(slide_run / "features", tmp_path / "cache")
    assert list_cached_bags(cache_directory) == list_cached_bags(slide_run / "features")

    def count_new_bags(run_name, table, *flags):
        before = list_cached_bags(cache_directory)
        run_script(
            *build_command(table, tmp_path / run_name, "--features", cache_directory, *flags)
        )
        after = list_cached_bags(cache_directory)
        assert after.items() >= before.items()
        return len(after) - len(before)

    other_encoder = write_encoder(tmp_path / "other", seed=1)
    assert count_new_bags("same", slide_table, "--model", encoder) == 0
    assert count_new_bags("weights", slide_table, "--model", other_encoder) == 8
    assert count_new_bags("size", slide_table, "--model", encoder, "--img-size 16") == 8
    assert count_new_bags("microns", slide_table, "--model", encoder, '--spec {"microns":112}') == 8

    new_slide = write_slide(tmp_path / "new.svs", make_tissue_image(seed=20), (512, 512), 0.5)
    table = write_extended_table(slide_table, tmp_path, [[new_slide, "B", "", "", ""]])
    assert count_new_bags("new", table, "--model", encoder) == 1
    write_slide(new_slide, make_tissue_image(seed=21), (512, 512), 0.5)
    assert count_new_bags("rescanned", table, "--model", encoder) == 1


@pytest.mark.slow
def test_feature_cache_with_other_adapter_adds_only_adapted_bags(
    slide_table, slide_run, trained_run_directory, tmp_path
):
    cache_directory = shutil.copytree(slide_run / "features", tmp_path / "cache")
    before = list_cached_bags(cache_directory)
    patch_run = shutil.copytree(trained_run_directory, tmp_path / "run")
    adapter = load_file(patch_run / "adapter.safetensors")
    adapter["f.encoder.blocks.3.attn.proj.B"] += 0.1
    save_file(adapter, patch_run / "adapter.safetensors")
    flags = "--run", patch_run, "--features", cache_directory
    run_script(*build_command(slide_table, tmp_path / "out", *flags))
    after = list_cached_bags(cache_directory)
    assert after.items() >= before.items()
    assert len(after) - len(before) == 8


def test_feature_cache_on_full_disk_leaves_no_partial_bag(
    slide_table, encoder, tmp_path, monkeypatch
):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(bag_file, "finish_bag_file", raise_disk_full)
    message = run_expecting_error(*build_command(slide_table, tmp_path, "--model", encoder))
    assert "No space left" in message
    assert {path.suffix for path in tmp_path.glob("features/*/*")} == {".jpg", ".json"}


# ---- Bad input -----------------------------------------------------------------------------------


@pytest.mark.slow
def test_train_slide_with_bad_slides_excludes_them_until_fixed(slide_table, encoder, tmp_path):
    blank_image = Image.new("RGB", (240, 240), BACKGROUND_COLOUR)
    write_slide(tmp_path / "blank.svs", blank_image, (1000, 1000), 0.5)
    (tmp_path / "invalid.svs").write_text("not a slide")
    write_slide(tmp_path / "corrupt_tile.svs", make_tissue_image(), (1024, 1024), 0.5)
    corrupt_tile(tmp_path / "corrupt_tile.svs", 0)
    bad_filenames = ["blank.svs", "invalid.svs", "missing.svs"]
    extra_rows = [[filename, "A", "tumour", "", ""] for filename in bad_filenames]
    extra_rows.append(["corrupt_tile.svs", "B", "", "", ""])
    table = write_extended_table(slide_table, tmp_path, extra_rows)
    command = build_command(table, tmp_path / "out", "--model", encoder)

    run_expecting_partial_failure(*command)
    metrics = read_json(tmp_path / "out/metrics.json")
    assert set(metrics["failed"]) == set(bad_filenames)
    assert "no tissue" in metrics["failed"]["blank.svs"]
    assert list(metrics["damaged_patches"].values()) == [1]
    assert metrics["hospitals"]["B"]["n"] == 5

    for seed, filename in enumerate(bad_filenames):
        write_slide(tmp_path / filename, make_tissue_image(seed=seed), (512, 512), 0.5)
    assert " 3 to do" in run_script(*command)


def test_train_slide_with_bags_of_two_widths_raises(tmp_path):
    table = write_bags(tmp_path)
    torch.save(torch.ones(3, 5), tmp_path / "B1.pt")
    assert "differ in width" in run_expecting_error(*build_command(table, tmp_path / "out"))


@pytest.mark.slow
def test_train_slide_and_eval_with_source_patient_in_target_raise(
    slide_table, slide_run, encoder, tmp_path
):
    table = write_extended_table(slide_table, tmp_path, [["x.svs", "B", "tumour", "a007", ""]])
    train_command = build_command(table, tmp_path / "out", "--model", encoder)
    assert "patient a007" in run_expecting_error(*train_command)
    eval_command = "eval.py", slide_run, "--target B --data", table, "--out", tmp_path / "out"
    assert "patient a007" in run_expecting_error(*eval_command)


def test_train_slide_with_patch_runs_source_as_target_raises(
    slide_table, trained_run_directory, tmp_path
):
    command = "train_slide.py --source B --target A --data", slide_table
    message = run_expecting_error(*command, "--run", trained_run_directory, "--out", tmp_path)
    assert "trained on the labels of A" in message


# ---- eval.py -------------------------------------------------------------------------------------


@pytest.mark.slow
def test_eval_with_unlabelled_slides_repeats_runs_predictions(slide_table, slide_run, tmp_path):
    run_script("eval.py", slide_run, "--target", slide_table.parent / "B", "--out", tmp_path)
    for column in ("p_tumour", "frozen_prediction"):
        assert read_prediction_column(tmp_path, column) == read_prediction_column(slide_run, column)
    assert set(read_prediction_column(tmp_path, "label")) == {""}
    assert len(list(tmp_path.glob("pictures/*_attention.jpg"))) == 4


@pytest.mark.slow
def test_eval_with_unsupported_slides_lists_them_without_predictions(
    slide_table, slide_run, tmp_path
):
    target = shutil.copytree(slide_table.parent / "B", tmp_path / "T")
    filenames = ["x.isyntax", "x.kfb", "x.qptiff", "x.vsi"]
    for filename in filenames:
        (target / filename).write_text("not readable")
    run_expecting_partial_failure(
        "eval.py", slide_run, "--target", target, "--out", tmp_path / "out"
    )
    rows = read_table(tmp_path / "out/predictions.csv")
    assert len(rows) == 8
    assert [os.path.basename(row["path"]) for row in rows if not row["prediction"]] == filenames


# ---- sample_patches.py ---------------------------------------------------------------------------


def test_sample_patches_with_unlabelled_flag_writes_unlabelled_target(
    slide_table, patches, fast_training_args, tmp_path
):
    target = tmp_path / "T"
    sample_command = (
        "sample_patches.py --target B --unlabelled --data",
        slide_table,
        "--out",
        target,
    )
    run_script(*sample_command, "--patches 12")
    slide_indices = [int(path.name[0]) for path in target.glob("*.png")]
    assert np.bincount(slide_indices).tolist() == [3, 3, 3, 3]

    train_command = "train_da.py --source", patches / "A", "--target", target, *fast_training_args
    run_script(*train_command, "--out", tmp_path / "run")
    assert read_prediction_column(tmp_path / "run", "label") == [""] * 12
    assert "not empty" in run_expecting_error(*sample_command)


def test_sample_patches_with_large_icc_profile_neither_applies_nor_saves_it(tmp_path):
    profile_bytes = 1_700_000
    png_contents = {}
    for name, options in {"plain": {}, "icc": {"iccprofile": os.urandom(profile_bytes)}}.items():
        directory = tmp_path / name
        directory.mkdir()
        write_tiff(directory / "a.tiff", [make_tissue_image(512)], 0.5, **options)
        run_script("sample_patches.py --target", directory, "--out", directory / "out")
        png_contents[name] = [path.read_bytes() for path in sorted(directory.glob("out/*.png"))]
    with tifffile.TiffFile(tmp_path / "icc/a.tiff") as file:
        assert len(file.pages[0].iccprofile) == profile_bytes
    assert len(png_contents["icc"]) == 4
    assert png_contents["icc"] == png_contents["plain"]


# ---- Slides that change, and slides' labels ------------------------------------------------------


@contextmanager
def preserve_times(path):
    stat = path.stat()
    yield
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


@pytest.mark.slow
def test_train_slide_after_change_that_digest_misses_does_not_reuse_results(
    slide_table, encoder, tmp_path, monkeypatch
):
    monkeypatch.setattr("slides.dataset.hash_slide", lambda slide: hash_values(slide.path))
    directory = shutil.copytree(slide_table.parent, tmp_path / "data")
    command = build_command(directory / "slides.csv", tmp_path / "run", "--model", encoder)
    path = directory / "B/7.svs"
    original = path.read_bytes()
    with preserve_times(path):
        corrupt_tile(path, 0)
    assert "corrupt patches" in run_script(*command)
    corrupt_probabilities = read_probabilities(tmp_path / "run")

    with preserve_times(path):
        path.write_bytes(original)
    stdout = run_script(*command)
    assert "7 slides stored, 1 to do" in stdout
    assert "corrupt patches" not in stdout
    assert not torch.equal(read_probabilities(tmp_path / "run"), corrupt_probabilities)

    path.chmod(0o600)
    assert "already finished" in run_script(*command)
    assert "8 slides stored" in run_script(*command, "--overwrite")
    with preserve_times(path):
        corrupt_tile(path, 0)
    assert "differs in data" in run_expecting_error(*command)
    run_script(*command, "--overwrite")
    assert torch.equal(read_probabilities(tmp_path / "run"), corrupt_probabilities)


def test_sample_patches_with_slide_labels_gives_them_to_the_same_patches(
    slide_table, encoder, tmp_path
):
    rows = read_table(slide_table)
    for row in rows:
        row["path"] = slide_table.parent / row["path"]
        row["label"] = "Tumour: grade 1/2" if row["patient"] in ("A7", "Aa.1", "Aa.2") else "normal"
    table = write_table(tmp_path / "slides.csv", [row.values() for row in rows], HEADER)
    command = "sample_patches.py --patches 16 --data", table
    run_script(*command, "--target A --out", tmp_path / "A")
    run_script(*command, "--target A --unlabelled --out", tmp_path / "unlabelled")
    labelled, unlabelled = (
        {path.read_bytes() for path in (tmp_path / name).rglob("*.png")}
        for name in ("A", "unlabelled")
    )
    assert labelled == unlabelled

    run_script(*command, "--target B --out", tmp_path / "B")
    flags = "--source", tmp_path / "A", "--target", tmp_path / "B", "--out", tmp_path / "run"
    stdout = run_script("train_da.py --adapter none --model", encoder, *flags)
    assert "source A: 16 patches (4 normal, 12 Tumour: grade 1/2)" in stdout
