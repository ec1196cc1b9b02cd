"""sample_patches.py, train_da.py and eval.py, from annotated slides to another hospital's maps."""

import json
import re

import numpy as np
import pytest
from helpers import (
    read_directory,
    read_json,
    read_probabilities,
    read_table,
    run_expecting_error,
    run_script,
    write_table,
)
from PIL import Image
from slide_helpers import make_tissue_image, write_tiff

HEADER = ("path", "hospital", "patient", "annotations")
PATCH_SIDE = 128  # in pixels, for --microns 64


def make_rectangle(class_name, left, top, right, bottom):
    """A GeoJSON feature, as QuPath exports it. `class_name` is None for an unclassified one."""
    ring = [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]
    classification = {"name": class_name} if class_name else None
    return {
        "type": "Feature",
        "geometry": {"type": "Polygon", "coordinates": [ring]},
        "properties": {"classification": classification},
    }


def write_hospitals(root):
    """Write slides of 1024 x 768 px at 0.5 microns per pixel, and return their table.

    The right half of each is darker, and is tumour. Only hospital A has annotations.
    """
    annotations = [
        make_rectangle("Normal", 0, 0, 520, 768),
        make_rectangle("Tumour", 510, 0, 1024, 500),
        make_rectangle(None, 0, 0, 9, 9),
        make_rectangle("Tiny", 0, 700, 9, 709),
    ]
    rows = []
    for index, stem in enumerate(["A/s1", "A/s2", "A/s3", "T/s1", "T/t2"]):
        hospital = stem[0]
        pixels = np.array(make_tissue_image(1024, index))[:768]
        pixels[:, 512:] -= np.array([70, 50, 30], np.uint8)
        (root / hospital).mkdir(exist_ok=True)
        write_tiff(root / f"{stem}.tiff", [pixels], 0.5)
        (root / f"{stem}.geojson").write_text(json.dumps(annotations))
        annotation_path = f"{stem}.geojson" if hospital == "A" else ""
        rows.append([f"{stem}.tiff", hospital, f"patient{index}", annotation_path])
    return write_table(root / "slides.csv", rows, HEADER)


def parse_patch_coords(path):
    x, y = re.search(r"_x(\d+)_y(\d+)\.png$", str(path)).groups()
    return int(x), int(y)


def read_tumour_map(path):
    """Each patch's p_Tumour, by its (x, y)."""
    return {(int(row["x"]), int(row["y"])): float(row["p_Tumour"]) for row in read_table(path)}


@pytest.fixture(scope="module")
def root(tmp_path_factory, fast_training_args):
    """A directory with slides.csv, and the outputs patches/A, patches/T, run and eval."""
    directory = tmp_path_factory.mktemp("annotated")
    table = write_hospitals(directory)
    source = directory / "patches/A"
    target = directory / "patches/T"
    sample_command = "sample_patches.py --microns 64 --data", table
    run_script(*sample_command, "--target A --patches 36 --out", source)
    run_script(*sample_command, "--target T --patches 30 --out", target)
    train_command = "train_da.py --source", source, "--target", target, *fast_training_args
    run_script(*train_command, "--out", directory / "run")
    run_script(
        "eval.py", directory / "run", "--target T --data", table, "--out", directory / "eval"
    )
    return directory


@pytest.fixture(scope="module")
def larger_patches(root, tmp_path_factory):
    """A directory of patches of T, of the default 128 microns."""
    directory = tmp_path_factory.mktemp("larger") / "T"
    command = "sample_patches.py --target T --patches 4 --data", root / "slides.csv"
    run_script(*command, "--out", directory)
    return directory


# ---- Sampling ------------------------------------------------------------------------------------


@pytest.mark.slow
@pytest.mark.parametrize(
    ("class_name", "left", "right", "bottom"), [("Normal", 0, 520, 768), ("Tumour", 520, 1024, 500)]
)
def test_sample_patches_with_annotations_samples_evenly_inside_each_class(
    class_name, left, right, bottom, root
):
    for slide in ("s1", "s2", "s3"):
        paths = list(root.glob(f"patches/A/{class_name}/{slide}/*"))
        assert len(paths) == 6
        for x, y in map(parse_patch_coords, paths):
            assert left <= x <= right - PATCH_SIDE
            assert y <= bottom - PATCH_SIDE


def test_sample_patches_with_unusable_annotations_reports_them(tmp_path):
    command = "sample_patches.py --target A --microns 64 --patches 36 --data"
    stdout = run_script(command, write_hospitals(tmp_path), "--out", tmp_path / "out")
    assert "1 objects skipped (no class)" in stdout
    assert "Tiny gave no patch" in stdout


@pytest.mark.slow
def test_sample_patches_with_ignored_or_rare_classes_excludes_them(tmp_path):
    table = write_hospitals(tmp_path)
    annotations = [
        make_rectangle("Region*", 0, 0, 1024, 768),  # QuPath ignores a class that ends in *
        make_rectangle("Ignore*", 0, 0, 128, 768),
        make_rectangle("Normal", 0, 0, 512, 768),
        make_rectangle("Necrosis", 896, 0, 1024, 128),
    ]
    (tmp_path / "A/s1.geojson").write_text(json.dumps(annotations))
    output = tmp_path / "out"
    stdout = run_script("sample_patches.py --target A --microns 64 --data", table, "--out", output)
    assert "Necrosis is excluded" in stdout
    assert {path.name for path in output.iterdir() if path.is_dir()} == {"Normal", "Tumour"}
    assert len(list(output.glob("Normal/s1/*"))) == 18


@pytest.mark.slow
def test_sample_patches_after_input_is_fixed_retries_without_replacing_untracked_images(tmp_path):
    table = write_hospitals(tmp_path)
    output = tmp_path / "out"
    command = (
        "sample_patches.py --target A --microns 64 --patches 12 --data",
        table,
        "--out",
        output,
    )

    out_of_bounds = make_rectangle("Normal", 0, 0, 90000, 90000)
    (tmp_path / "A/s1.geojson").write_text(json.dumps(out_of_bounds))
    assert "s1.geojson" in run_expecting_error(*command)
    assert not output.exists()

    write_hospitals(tmp_path)
    (tmp_path / "A/s2.tiff").write_text("corrupt")
    assert "A/s2.tiff" in run_expecting_error(*command)
    assert len(list(output.glob("*/*/*.png"))) == 12

    write_hospitals(tmp_path)
    run_script(*command)
    assert len(list(output.glob("*/*/*.png"))) == 12
    assert len(list(output.glob("*/s2/*.png"))) == 4

    (output / "Normal/untracked.png").write_text("user data")
    before = read_directory(output)
    assert "untracked.png exists" in run_expecting_error(*command, "--overwrite")
    assert (output / "Normal/untracked.png").read_text() == "user data"
    assert read_directory(output).keys() == before.keys()


# ---- The patch size ------------------------------------------------------------------------------


@pytest.mark.slow
def test_train_da_with_sampled_patches_records_their_microns(root):
    assert read_json(root / "run/config.json")["encoder"]["spec"]["microns"] == 64


@pytest.mark.slow
def test_train_da_with_two_patch_sizes_raises(root, larger_patches, fast_training_args, tmp_path):
    command = "train_da.py --source", root / "patches/A", "--target", larger_patches
    assert "differ in size" in run_expecting_error(*command, *fast_training_args, "--out", tmp_path)


@pytest.mark.slow
def test_eval_with_other_patch_size_raises(root, larger_patches, tmp_path):
    command = "eval.py", root / "run", "--target", larger_patches
    assert "128 microns" in run_expecting_error(*command, "--out", tmp_path)


# ---- Maps ----------------------------------------------------------------------------------------


@pytest.mark.slow
def test_eval_with_slides_writes_three_map_files_each(root):
    maps = root / "eval/maps"
    expected = {"s1.csv", "s1.geojson", "s1.png", "t2.csv", "t2.geojson", "t2.png"}
    assert set(read_directory(maps)) == expected
    assert list(read_table(maps / "t2.csv")[0]) == ["x", "y", "prediction", "p_Normal", "p_Tumour"]
    assert read_json(maps / "t2.geojson")["type"] == "FeatureCollection"
    with Image.open(maps / "t2.png") as image:
        assert image.width > 800


@pytest.mark.slow
def test_eval_with_slides_locates_tumour_at_training_patch_size(root):
    path = root / "eval/maps/t2.csv"
    expected_coords = {(PATCH_SIDE * x, PATCH_SIDE * y) for x in range(8) for y in range(6)}
    assert set(read_tumour_map(path)) == expected_coords
    for row in read_table(path):
        assert row["prediction"] == ("Tumour" if int(row["x"]) >= 512 else "Normal")


@pytest.mark.slow
def test_eval_with_slides_predicts_mean_of_map(root):
    expected = np.mean(list(read_tumour_map(root / "eval/maps/t2.csv").values()))
    assert read_probabilities(root / "eval")[1, 1] == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_eval_with_slides_matches_predictions_for_sampled_patches(root):
    tumour_map = read_tumour_map(root / "eval/maps/t2.csv")
    rows = [row for row in read_table(root / "run/predictions.csv") if "_t2_x" in row["path"]]
    assert len(rows) == 15
    assert {row["patient"] for row in rows} == {"patient4"}
    for row in rows:
        expected = tumour_map[parse_patch_coords(row["path"])]
        assert float(row["p_Tumour"]) == pytest.approx(expected, abs=0.02)


@pytest.mark.slow
def test_eval_with_source_and_target_slides_reuses_cache_and_distinguishes_them(root, tmp_path):
    command = "eval.py", root / "run", "--target A T --data", root / "slides.csv"
    stdout = run_script(*command, "--features", root / "eval/features", "--out", tmp_path)
    assert "2 slides stored, 3 to do" in stdout
    assert "A (source, trained on" in stdout
    assert len(list(tmp_path.glob("maps/s1*.csv"))) == 2  # both hospitals have an s1
