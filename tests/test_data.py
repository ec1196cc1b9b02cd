"""Tables, directories and images in the forms in which users save them."""

import os
import shutil

import numpy as np
import pytest
import tifffile
import torch
from data_helpers import (
    add_broken_link,
    add_source_class_with_one_patch,
    create_empty_files,
    create_layout,
    misspell_target_class,
    remove_all_but_one_source_class,
    truncate_target_patch,
    write_table_with_ids,
)
from helpers import (
    make_patch_image,
    read_json,
    read_table,
    run_expecting_error,
    run_script,
    write_table,
)
from PIL import Image

import data
from inputs.discovery import find_hospitals
from robust.sampler import sample_indices


@pytest.fixture
def data_directory(patches, tmp_path):
    """A copy of `patches` that a test may modify."""
    return shutil.copytree(patches, tmp_path / "data")


@pytest.fixture
def probe_command(fast_training_args, tmp_path):
    """Fits only the frozen probe, and writes in `tmp_path`/run. The caller names the hospitals."""
    return ("train_da.py --adapter none", *fast_training_args, "--out", tmp_path / "run")


# ---- Tables --------------------------------------------------------------------------------------

TABLE = "path,hospital,label,patient,mpp\na/1.png,Zürich,tumour,007,0.25\na/2.png,07,,7,\n"
SEMICOLON_TABLE = TABLE.replace(",", ";").replace("0.25", "0,25")
R_TABLE = (
    '"","path","hospital","label","patient","mpp"\n'
    '"1","a/1.png","Zürich","tumour","007",0.25\n'
    '"2","a/2.png","07",NA,"7",NA\n'
)
TABLE_VARIANTS = {
    "unchanged": TABLE,
    "bom and crlf": "\ufeff" + TABLE.replace("\n", "\r\n"),
    "cr": TABLE.replace("\n", "\r"),
    "semicolons and a decimal comma": SEMICOLON_TABLE,
    "sep line": "sep=;\n" + SEMICOLON_TABLE,
    "tabs": TABLE.replace(",", "\t"),
    "header case": TABLE.replace("path,hospital", "Path,HOSPITAL"),
    "spaces": TABLE.replace(",", " , "),
    "title": "Cohort, 2026 (path list),,,\n\n" + TABLE,
    "empty rows": TABLE.replace("\n", "\n,,,,\n\n"),
    "extra columns": TABLE.replace("\n", ",note,\n"),
    "backslashes": TABLE.replace("/", "\\"),
    "n/a": TABLE.replace(",,7,", ",N/A,7,n/a"),
    "sql and pandas": TABLE.replace(",,7,", ",NULL,7,<NA>"),
    "R": R_TABLE,
}


@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_read_table_for_each_format_variant_gives_same_samples(variant, tmp_path):
    table = tmp_path / "table.csv"
    table.write_bytes(TABLE_VARIANTS[variant].encode())
    actual = [
        (sample.file, sample.hospital, sample.label, sample.slide, sample.patient, sample.mpp)
        for sample in data.read_table(table)
    ]
    assert actual == [
        (str(tmp_path / "a" / "1.png"), "Zürich", "tumour", "", "007", 0.25),
        (str(tmp_path / "a" / "2.png"), "07", "", "", "7", None),
    ]


@pytest.mark.parametrize(
    "content, expected_message",
    [
        (TABLE.encode("utf-16"), "not UTF-8"),
        (TABLE.encode("cp1252"), "not UTF-8"),
        (b"file,site,class\n", "path and hospital"),
        (TABLE.replace("patient", "Label").encode(), "two columns are named label"),
        (TABLE.replace("0.25", "0,25").encode(), "line 2: more cells"),
        (TABLE.replace("0.25", "40x").encode(), "line 2: mpp"),
        (TABLE.replace(",07,", ",,").encode(), "line 3: the hospital is empty"),
        (TABLE.replace("tumour", '"tumour').encode(), "quote"),
    ],
)
def test_read_dataset_with_ambiguous_table_names_cause(content, expected_message, tmp_path):
    table = tmp_path / "table.csv"
    table.write_bytes(content)
    with pytest.raises(data.InputError, match=expected_message):
        data.read_dataset(table)


def test_eval_with_table_without_label_column_treats_patches_as_unlabelled(
    trained_run_directory, patches, tmp_path
):
    rows = [[path, "T"] for path in patches.glob("C/*/*")]
    table = write_table(tmp_path / "table.csv", rows, ("Path", "Hospital"))
    command = ("eval.py", trained_run_directory, "--target T --data", table)
    assert "30 unlabelled" in run_script(*command, "--out", tmp_path / "out")


def test_predictions_table_with_formula_like_labels_escapes_them(probe_command, patches, tmp_path):
    new_labels = {"normal": "=1+1", "stroma": "@x", "tumour": "-1"}
    rows = [
        [patches / row["path"], row["hospital"], new_labels[row["label"]]]
        for row in read_table(patches / "patches.csv")
    ]
    table = write_table(tmp_path / "table.csv", rows)
    run_script(*probe_command, "--source A --target B --data", table)
    predictions = read_table(tmp_path / "run/predictions.csv")
    assert {row["label"] for row in predictions} == {"'=1+1", "'@x", "-1"}


# ---- Directories ---------------------------------------------------------------------------------


def test_read_dataset_with_hidden_and_system_files_skips_them(tmp_path):
    expected = {
        ("H/Tümor/a.PNG", "Tümor", ""),
        ("H/Tümor/slide 1/deep/图.JPeG", "Tümor", "slide 1"),
        ("H/unlabelled.tif", "", ""),
    }
    skipped_paths = [
        ".DS_Store",
        "H/Tümor/._a.PNG",
        "H/Tümor/Thumbs.db",
        "H/.ipynb_checkpoints/a.png",
        "__MACOSX/H/x/a.png",
    ]
    create_empty_files(tmp_path, [path for path, _, _ in expected])
    create_empty_files(tmp_path, skipped_paths)
    actual = {
        (os.path.relpath(sample.file, tmp_path), sample.label, sample.slide)
        for sample in data.flatten_samples(data.read_dataset(tmp_path))
    }
    assert actual == expected


@pytest.mark.parametrize(
    "layout, expected_message",
    [
        ("train/normal train/tumour val/normal val/tumour", "splits and not classes"),
        ("Train Test", "splits and not classes"),
        ("s1/normal s1/tumour s2/normal s2/tumour", "<slide>/<class>"),
        ("s1/0 s2/1 s3/0", "<slide>/<class>"),
        ("slide0/0 slide0/1 slide1/0 slide1/1", "<slide>/<class>"),
        ("train_images/no test_images/no", "splits and not classes"),
    ],
)
def test_find_hospitals_with_non_class_directories_raises_unless_unlabelled(
    layout, expected_message, tmp_path
):
    directory = create_layout(tmp_path / "A", layout)
    with pytest.raises(data.InputError, match=expected_message):
        find_hospitals(None, [str(directory)], ["patches"])
    _, kind = find_hospitals(tmp_path, ["A"], ["patches"], unlabelled_names=["A"])
    assert kind == "patches"


@pytest.mark.parametrize(
    "layout",
    [
        "normal/s1 stroma/s1 tumour/s1 tumour/s2",
        "0/s1 1/s1 1/s2",
        "g3/s1 g4/s2",
        "no/x yes/y",
        "0/extra 0/s1 1/s1 1/s2",
        "g1/a g1/b g2/c",
    ],
)
def test_find_hospitals_with_slides_inside_classes_reads_both(layout, tmp_path):
    directory = create_layout(tmp_path / "A", layout)
    hospitals, _ = find_hospitals(None, [str(directory)], ["patches"])
    assert [f"{sample.label}/{sample.slide}" for sample in hospitals["A"]] == layout.split()


def test_eval_with_slide_among_patches_reports_skipping_it(
    trained_run_directory, patches, tmp_path
):
    target = shutil.copytree(patches / "C", tmp_path / "T")
    (target / "scan.svs").touch()
    (target / "sampling.json").write_text('{"slides": ["from another tool"]}')
    command = ("eval.py", trained_run_directory, "--target", target)
    stdout = run_script(*command, "--out", tmp_path / "out")
    assert "skipped 1 files" in stdout
    assert "n = 30" in stdout


def test_eval_with_partly_labelled_target_prints_scored_count(
    trained_run_directory, patches, tmp_path
):
    target = shutil.copytree(patches / "C", tmp_path / "T")
    for path in sorted(target.glob("stroma/*")):
        path.rename(target / path.name)
    command = ("eval.py", trained_run_directory, "--target", target)
    assert "n = 30, of which 20 are scored" in run_script(*command, "--out", tmp_path / "out")


# ---- Images --------------------------------------------------------------------------------------


@pytest.mark.parametrize("filename", ["patch.png", "patch.tif"])
def test_open_image_for_each_pixel_mode_gives_expected_rgb(filename, tmp_path):
    image = make_patch_image(np.random.default_rng(0), 1)
    grey = image.convert("L")
    grey_16_bit = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    palette = image.quantize()
    with_transparent_pixel = image.convert("RGBA")
    with_transparent_pixel.putpixel((0, 0), (0, 0, 0, 0))
    with_white_pixel = image.copy()
    with_white_pixel.putpixel((0, 0), (255, 255, 255))
    cases = [
        (with_transparent_pixel, with_white_pixel),
        (palette, palette),
        (grey, grey),
        (grey.convert("LA"), grey),
        (grey_16_bit, grey),
    ]
    for saved, expected in cases:
        saved.save(tmp_path / filename)
        actual = data.open_image(str(tmp_path / filename))
        assert actual.tobytes() == expected.convert("RGB").tobytes(), saved.mode


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_open_image_with_16_bit_rgb_tiff_gives_8_bit_pixels(compression, tmp_path):
    image = make_patch_image(np.random.default_rng(0), 1)
    path = tmp_path / "patch.tif"
    tifffile.imwrite(path, np.asarray(image).astype(np.uint16) * 257, compression=compression)
    assert data.open_image(str(path)).tobytes() == image.tobytes()


@pytest.mark.parametrize(
    "pixels, expected_message",
    [
        (np.full((8, 8, 3), 4095, np.uint16), "12 of its 16 bits"),
        (np.full((8, 8), 255, np.uint16), "8 of its 16 bits"),
        (np.ones((8, 8), np.float32), "32-bit"),
        (np.ones((5, 8, 8), np.uint8), "several pages"),
        (np.ones((2, 5000), np.uint8), "limit"),
    ],
)
def test_open_image_with_ambiguous_pixels_names_file_and_cause(pixels, expected_message, tmp_path):
    path = tmp_path / "ambiguous.tif"
    tifffile.imwrite(path, pixels)
    with pytest.raises(data.InputError, match=f"ambiguous.tif.*{expected_message}"):
        data.open_image(str(path))


# ---- Classes -------------------------------------------------------------------------------------


def test_train_da_with_varied_spellings_and_image_sizes_matches_classes_by_name(
    probe_command, data_directory, tmp_path
):
    (data_directory / "C/tumour").rename(data_directory / "C/Tumour ")
    (data_directory / "B/tumour").rename(data_directory / "B/TUMOUR")
    shutil.rmtree(data_directory / "B/normal")
    resized_path = data_directory / "A/normal/0.png"
    Image.open(resized_path).resize((70, 51)).save(resized_path)
    run_script(*probe_command, "--source A C --target b --data", data_directory)
    metrics = read_json(tmp_path / "run/metrics.json")
    assert metrics["classes"] == ["normal", "stroma", "tumour"]
    assert np.sum(metrics["hospitals"]["B"]["confusion"], 1).tolist() == [0, 8, 8]


def test_train_da_with_numeric_and_none_labels_gives_one_class_per_value(
    probe_command, patches, tmp_path
):
    spellings = {
        "normal": ("0", "0", "0.0"),
        "stroma": ("-1", "-1", "-1.0"),
        "tumour": ("None", "None", "None"),
    }
    rows = [
        [patches / row["path"], row["hospital"], spellings[row["label"]][index % 3]]
        for index, row in enumerate(read_table(patches / "patches.csv"))
    ]
    table = write_table(tmp_path / "table.csv", rows)
    stdout = run_script(*probe_command, "--source A --target B --data", table)
    assert "source A: 36 patches (12 -1, 12 0, 12 None)" in stdout


# ---- Invalid input -------------------------------------------------------------------------------


@pytest.mark.parametrize(
    "flags, expected_message",
    [
        ("--source D", "unknown hospital 'D'. Known: A, B, C"),
        ("--source b", "named twice"),
        ("--epochs 0", "--epochs"),
        ("--lam nan", "--lam"),
        ("--batch-size 3", "--batch-size"),
        ("--img-size 30", "multiple of"),
        ("--device cuda:99", "not present"),
        ("--model unii", "Presets"),
        ("--steps 5", "--steps"),
        ('--spec {"heads":"two"}', "heads must be a number"),
    ],
)
def test_train_da_with_invalid_flag_fails_without_writing(
    flags, expected_message, patches, fast_training_args, tmp_path
):
    command = ("train_da.py --source A --target B --data", patches, *fast_training_args)
    assert expected_message in run_expecting_error(*command, flags, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "introduce_fault, expected_message",
    [
        (remove_all_but_one_source_class, "only the class 'tumour'"),
        (misspell_target_class, "'tumor', which no source has"),
        (truncate_target_patch, "3.png"),
        (add_broken_link, "is a link to"),
        (add_source_class_with_one_patch, "'tumor' is too small"),
    ],
)
def test_train_da_with_invalid_data_fails_without_writing(
    introduce_fault, expected_message, data_directory, fast_training_args, tmp_path
):
    introduce_fault(data_directory)
    command = ("train_da.py --source A --target B --data", data_directory, *fast_training_args)
    assert expected_message in run_expecting_error(*command, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_train_da_with_mistyped_model_fails_before_decoding_images(
    data_directory, fast_training_args, tmp_path
):
    truncate_target_patch(data_directory)  # decoding would report this file instead
    command = ("train_da.py --source A --target B --data", data_directory, *fast_training_args)
    assert "Presets" in run_expecting_error(*command, "--model unii --out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


# ---- Overlap between sources and targets ---------------------------------------------------------


def test_leakage_check_rejects_shared_patient_but_not_generic_slide_id(
    probe_command, patches, tmp_path
):
    table = tmp_path / "table.csv"
    command = (*probe_command, "--source A --target B --overwrite --data", table)

    write_table_with_ids(table, patches, slide="7", patient="p1")
    assert "patient p1" in run_expecting_error(*command)

    write_table_with_ids(table, patches, slide="7")
    assert "inflates" not in run_script(*command)

    write_table_with_ids(table, patches, slide="7", patient="A")
    message = run_expecting_error("eval.py", tmp_path / "run", "--target C --data", table)
    assert "patient A" in message

    write_table_with_ids(table, patches, slide="TCGA-05-4250-01Z", patient="")
    assert "24 come from slides that the sources have too" in run_script(*command)


def test_leakage_check_identifies_training_data_by_content_not_directory_name(
    probe_command, patches, tmp_path
):
    source = shutil.copytree(patches / "A", tmp_path / "A" / "train")
    target = shutil.copytree(patches / "C", tmp_path / "C" / "train")
    run_script(*probe_command, "--source", source, "--target", patches / "B")
    command = ("eval.py", tmp_path / "run")
    assert "train (target; n = 30)" in run_script(*command, "--target", target)

    renamed_source = shutil.copytree(source, tmp_path / "renamed")
    assert "renamed (source, trained on" in run_script(*command, "--target", renamed_source)

    shutil.copy(source / "normal/0.png", target / "normal/copy.png")
    assert "1 are copies of source data" in run_script(*command, "--overwrite --target", target)


# ---- Sampling ------------------------------------------------------------------------------------


@pytest.mark.parametrize("seed", range(5))
def test_sample_indices_for_any_count_balances_classes_and_rows(seed):
    torch.manual_seed(seed)
    row_count = 37
    y = torch.randint(4, (row_count,)) ** 2  # the labels need not be consecutive
    sample_count = 20 + 31 * seed

    indices = sample_indices(row_count, y, sample_count)
    assert len(indices) == sample_count
    _, counts_by_class = y[indices].unique(return_counts=True)
    assert np.ptp(counts_by_class.numpy()) <= 1
    counts_by_row = indices.bincount(minlength=row_count)
    for label in y.unique():
        assert np.ptp(counts_by_row[y == label].numpy()) <= 1

    unlabelled_indices = sample_indices(row_count, None, sample_count)
    assert np.ptp(unlabelled_indices.bincount(minlength=row_count).numpy()) <= 1
