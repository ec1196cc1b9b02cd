"""Files as laboratories save them. Each gives the clean result, or an error with the cause."""

import argparse
import io
import shutil
import threading
from pathlib import Path
from unittest import mock

import h5py
import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from feature_file_helpers import write_h5
from helpers import (
    make_patch_image,
    read_json,
    read_table,
    run_expecting_error,
    run_expecting_partial_failure,
    run_script,
    write_table,
)
from markdown_it import MarkdownIt
from PIL import Image
from safetensors.torch import load_file
from slide_helpers import make_tissue_image, read_level_zero, write_tiff, write_ycbcr_tagged_rgb

import data
import vit
from data import InputError, Sample
from inputs import discovery
from inputs.feature_files import validate_feature_files
from inputs.feature_metadata import normalise_encoder_name
from paper.tables import escape_markdown, format_markdown
from runtime.arguments import parse_reproduce_args, parse_train_dg_args
from slides import reader

RGB = np.asarray(make_patch_image(np.random.default_rng(0), 1))

# ---- Tables and directories ----------------------------------------------------------------------


@pytest.mark.parametrize(
    "patient, slide",
    [
        ("patient_id", "slide_id"),
        ("Patient ID", "Slide Name"),
        ("case_id", "SlideID"),
        ("bcr_patient_barcode", "wsi_id"),
        ("Subject", "SLIDE"),
    ],
)
def test_read_table_with_other_id_names_uses_and_prints_them(patient, slide, tmp_path, capsys):
    header = ["path", "hospital", "patient_age", "inpatient", patient, slide]
    table = write_table(tmp_path / "t.csv", [["a.png", "A", 61, "yes", "P1", "S1"]], header)
    (sample,) = data.read_table(table)
    assert (sample.patient, sample.slide) == ("P1", "S1")
    stdout = capsys.readouterr().out
    assert f"{patient} as patient; ignoring patient_age, inpatient" in stdout


def test_read_table_with_two_id_columns_prefers_patient_or_raises(tmp_path):
    row = ["a.png", "A", "C1", "P1"]
    table = write_table(tmp_path / "t.csv", [row], ["path", "hospital", "case_id", "patient_id"])
    assert data.read_table(table)[0].patient == "P1"
    write_table(table, [row], ["path", "hospital", "patient_no", "patient_code"])
    with pytest.raises(InputError, match="patient_no and patient_code"):
        data.read_table(table)


@pytest.mark.parametrize("mpp", ["0.000499", "10", "40"])
def test_read_table_with_mpp_out_of_range_names_value_and_range(mpp, tmp_path):
    table = write_table(tmp_path / "t.csv", [["a.svs", "A", mpp]], ["path", "hospital", "mpp"])
    with pytest.raises(InputError, match=f"from 0.05 to 5 .*{mpp}"):
        data.read_table(table)


def test_commands_with_patches_of_other_physical_size_are_rejected(patches, encoder, tmp_path):
    mpp = {"A": 0.25, "B": 0.27, "C": 2.0}
    rows = [
        [patches / row["path"], row["hospital"], row["label"], mpp[row["hospital"]]]
        for row in read_table(patches / "patches.csv")
    ]
    table = write_table(tmp_path / "t.csv", rows, ["path", "hospital", "label", "mpp"])
    command = "train_da.py --adapter none --source A --data", table, "--model", encoder
    command += "--out", tmp_path / "run"
    assert "8 microns at A, and 64 at C" in run_expecting_error(*command, "--target C")
    run_script(*command, "--target B")
    assert "64 at C" in run_expecting_error("eval.py", tmp_path / "run", "--target C --data", table)


def test_find_hospitals_with_unknown_formats_names_every_skipped_file(tmp_path, capsys):
    for name in (
        "A/a.svs",
        "A/b.sdpc",
        "A/x/c.i2syntax",
        "A/d",
        "B/e.sdpc",
        "A/m.mrxs",
        "A/m/1.dat",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    discovery.find_hospitals(tmp_path, ["A"], ["slides"])
    lines = capsys.readouterr().out.splitlines()
    assert [line.rpartition(": ")[2] for line in lines] == ["b.sdpc, d", "c.i2syntax"]
    with pytest.raises(InputError):
        discovery.find_hospitals(None, [str(tmp_path / "B")], ["slides"])
    assert "e.sdpc" in capsys.readouterr().out


def test_find_hospitals_with_directory_of_each_class_takes_it_for_no_slide(tmp_path):
    for label in ("no", "yes"):
        (tmp_path / "A" / label / "h5_files").mkdir(parents=True)
        (tmp_path / "A" / label / "h5_files/a.h5").touch()
    hospitals, _ = discovery.find_hospitals(tmp_path, ["A"], ["features"])
    assert [(sample.label, sample.slide) for sample in hospitals["A"]] == [("no", ""), ("yes", "")]


def test_add_sampling_metadata_with_many_slides_parses_file_once(tmp_path):
    (tmp_path / "sampling.json").write_text('{"pfm-lmmd": [], "slides": {}}')
    files = [str(tmp_path / f"a/s{index}/s{index}_x0_y0.png") for index in range(5)]
    with mock.patch.object(discovery, "read_json", wraps=discovery.read_json) as spy:
        discovery.add_sampling_metadata([Sample(file, file, "A") for file in files])
    assert spy.call_count == 1


def test_parser_with_repeated_list_flag_drops_no_value(capsys):
    with mock.patch("sys.argv", "x --source A --source B --target T U --target V".split()):
        args = parse_train_dg_args("")
    assert (args.source, args.target) == (["A", "B"], ["T", "U", "V"])
    with mock.patch("sys.argv", "x --data D --seeds 1 --seeds 2".split()):
        assert parse_reproduce_args("").seeds == [1, 2]
    with pytest.raises(SystemExit):
        run_script("train_da.py --source A --target T --target U")
    assert "given twice" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["<img src=x>", "_a_ *b* ~~c~~", "[a](b) | `c` &amp; \\", "a_b"])
def test_markdown_with_any_hospital_name_renders_as_that_text(name):
    markdown = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    for text in (escape_markdown(name), format_markdown([["Pair"], [name]])):
        inline = [token for token in markdown.parse(text) if token.type == "inline"][-1]
        assert [(child.type, child.content) for child in inline.children] == [("text", name)]


# ---- Pixels --------------------------------------------------------------------------------------

WRITERS = {
    "a.tif": lambda path, pixels: tifffile.imwrite(path, pixels, photometric="rgb"),
    "planar.tif": lambda path, pixels: tifffile.imwrite(
        path, pixels.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"
    ),
    "a.png": lambda path, pixels: path.write_bytes(imagecodecs.png_encode(pixels)),
    "a.jp2": lambda path, pixels: path.write_bytes(
        imagecodecs.jpeg2k_encode(pixels, codecformat="jp2")
    ),
}


@pytest.mark.parametrize("filename", WRITERS)
def test_open_image_with_deep_pixels_gives_8_bits_or_names_depth(filename, tmp_path):
    path = tmp_path / filename
    for rgb in (np.maximum(RGB, 255 * np.eye(32, dtype=np.uint8)[..., None]), RGB // 4):
        WRITERS[filename](path, rgb.astype(np.uint16) * 257)
        assert np.array_equal(data.open_image(str(path)), rgb)
    for bit_count in (10, 13, 14, 15):
        WRITERS[filename](path, RGB.astype(np.uint16) << (bit_count - 8))
        with pytest.raises(InputError, match=f"{bit_count} of its 16 bits"):
            data.open_image(str(path))


@pytest.mark.parametrize("dtype, factor", [(np.uint8, 1), (np.uint16, 257)])
def test_open_image_with_min_is_white_tiff_is_not_inverted(dtype, factor, tmp_path):
    grey = RGB[..., 1]
    tifffile.imwrite(
        tmp_path / "a.tif", (255 - grey).astype(dtype) * factor, photometric="miniswhite"
    )
    assert np.array_equal(np.asarray(data.open_image(str(tmp_path / "a.tif")))[..., 0], grey)


@pytest.mark.parametrize("progressive", [False, True])
def test_open_image_with_corrupt_jpeg_names_file(progressive, tmp_path):
    buffer = io.BytesIO()
    make_tissue_image(256).save(buffer, "JPEG", quality=95, progressive=progressive)
    encoded = buffer.getvalue()
    middle = len(encoded) // 2
    path = tmp_path / "patch.jpg"
    path.write_bytes(encoded + bytes(100))
    assert np.array_equal(data.open_image(str(path)), Image.open(buffer))
    for content in (
        encoded[:middle].ljust(len(encoded), b"\0"),
        encoded[:middle] + encoded[-2:],
        encoded[:middle] + bytes(2048) + encoded[middle + 2048 :],
    ):
        path.write_bytes(content)
        with pytest.raises(InputError, match="patch.jpg"):
            data.open_image(str(path))


@pytest.mark.parametrize("subsampling, has_jfif", [("420", True), ("420", False), ("444", True)])
def test_readers_with_ycbcr_tiles_tagged_rgb_give_true_colours(subsampling, has_jfif, tmp_path):
    expected = np.asarray(make_tissue_image(512))
    path = write_ycbcr_tagged_rgb(tmp_path / "a.svs", expected, subsampling, has_jfif)
    for actual in (read_level_zero(reader.open_slide(path)), data.open_image(path)):
        assert np.abs(np.asarray(actual, int) - expected).mean() < 4


def test_open_image_with_jpeg_compressed_tiff_rejects_only_corrupt_one(tmp_path):
    path = tmp_path / "patch.tif"
    make_tissue_image(256).save(path, compression="jpeg")
    assert np.abs(np.asarray(data.open_image(str(path)), int) - Image.open(path)).max() <= 2
    with tifffile.TiffFile(path) as file:
        offset, byte_count = file.pages[0].dataoffsets[0], file.pages[0].databytecounts[0]
    with path.open("rb+") as file:
        file.seek(offset + byte_count // 2)
        file.write(bytes(byte_count // 2))
    with pytest.raises(InputError, match="patch.tif"):
        data.open_image(str(path))


def test_open_slide_with_14_bit_tiles_names_depth(tmp_path):
    pixels = np.asarray(make_tissue_image(256)).astype(np.uint16)
    assert reader.open_slide(write_tiff(tmp_path / "a.tiff", [pixels * 257], 0.5)).mpp == 0.5
    with pytest.raises(InputError, match="b.tiff.*14 of its 16 bits"):
        reader.open_slide(write_tiff(tmp_path / "b.tiff", [pixels * 64], 0.5))


def test_prefetch_in_threads_when_closed_by_its_own_worker_does_not_join_it():
    is_suspended = threading.Event()
    is_closed = threading.Event()

    def close_generator(task):
        if task == 1:
            is_suspended.wait()
            generator.close()  # as the garbage collector may
            is_closed.set()

    generator = data.prefetch_in_threads(close_generator, range(2), workers=1)
    next(generator)
    is_suspended.set()
    assert is_closed.wait(timeout=10)


# ---- Feature files -------------------------------------------------------------------------------


def validate_two_files(directory, first, second, encoder=""):
    """`first` and `second` are attributes: TRIDENT's go on `coords`, and others on the file."""
    samples = []
    for name, attributes in (("a.h5", first), ("b.h5", second)):
        with h5py.File(directory / name, "w") as file:
            file["feats"], file["coords"] = np.random.default_rng(len(samples)).random((2, 4, 2))
            (file["coords"] if "patch_size" in attributes else file).attrs.update(attributes)
        samples.append(Sample(name, str(directory / name), "A", encoder=encoder))
    return validate_feature_files({"A": samples})


def make_trident_attributes(patch_size, magnification):
    return {"patch_size": patch_size, "target_magnification": magnification}


@pytest.mark.parametrize(
    "first, second, message",
    [
        ({"tile_size_um": 256.0}, {"tile_size": 112.0}, "256 in a.h5, 112 in b.h5"),
        (make_trident_attributes(256, 20), make_trident_attributes(224, 20), "tile size"),
        (make_trident_attributes(256, 20), make_trident_attributes(512, 40), "magnification"),
        (make_trident_attributes(256, 20), {"tile_size_um": 256.0}, "128 in a.h5"),
        ({"patch_size": 256}, {"patch_size": 512}, "in pixels"),
        ({"encoder": "titan"}, {"encoder": "chief"}, "titan in a.h5, chief in b.h5"),
        ({"extractor": "uni", "encoder": "a"}, {"extractor": "uni", "encoder": "b"}, "slide enc"),
        ({"extractor": "uni"}, {"extractor": "uni2"}, "column `encoder`"),
    ],
)
def test_validate_feature_files_that_disagree_names_both_values(first, second, message, tmp_path):
    with pytest.raises(InputError, match=message):
        validate_two_files(tmp_path, first, second)


def test_validate_feature_files_that_agree_or_state_nothing_succeeds(tmp_path):
    stamp = {"tile_size_um": 128.5, "tile_size_px": 256}
    assert validate_two_files(tmp_path, make_trident_attributes(256, 20), stamp).info.microns == 128
    assert validate_two_files(tmp_path, {}, stamp).info.microns == 128.5
    names = {"extractor": "mine"}, {"extractor": "other"}
    assert validate_two_files(tmp_path, *names, encoder="ours").info.encoder == "ours"


def test_normalise_encoder_name_joins_spellings_and_no_encoders():
    encoders = [
        ["uni", "uni_v1", "UNI", "uni-0a1b2c3d"],
        ["uni2-4e5f6a7b", "uni_v2", "MahmoodLab/UNI2-h"],
        ["conch", "conch_v1"],
        ["conch_v15", "conch1_5", "conch-v1.5"],
        ["hoptimus0", "h-optimus-0"],
        ["hoptimus1", "h-optimus-1"],
        ["virchow"],
        ["virchow2"],
    ]
    normalised = [set(map(normalise_encoder_name, spellings)) for spellings in encoders]
    assert all(len(names) == 1 for names in normalised)
    assert len(set.union(*normalised)) == len(encoders)


@pytest.mark.parametrize("value", [65504, -100])
def test_train_da_with_one_overflowed_value_excludes_that_file(value, tmp_path):
    rng = np.random.default_rng(0)
    rows = []
    for index in range(24):
        bag = (rng.normal(size=(40, 32)) + 0.5 * (index % 2)).astype(np.float16)
        bag[0, 0] = value if index == 0 else 0
        write_h5(tmp_path / f"{index}.h5", {"extractor": "ctranspath"}, feats=bag)
        rows.append([f"{index}.h5", "AT"[index // 12], index % 2])
    flags = "--data", write_table(tmp_path / "t.csv", rows), "--out", tmp_path / "run"
    run_expecting_partial_failure("train_da.py --source A --target T --adapter none", *flags)
    metrics = read_json(tmp_path / "run/metrics.json")
    assert list(metrics["failed"]) == ["0.h5"]
    assert metrics["hospitals"]["T"]["balanced_accuracy"] == 1
    assert read_json(tmp_path / "run/config.json")["settings"]["model"] == "ctranspath"


# ---- Checkpoints ---------------------------------------------------------------------------------


def add_prefix(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


def chunk_blocks(state):
    """DINOv2's names for two chunks of two blocks."""
    return {
        f"blocks.{int(key[7]) // 2}.{key[7:]}" if key.startswith("blocks.") else key: tensor
        for key, tensor in state.items()
    }


def make_dino_checkpoint(state):
    student = {key: torch.zeros_like(tensor) for key, tensor in state.items()}
    return {
        "student": add_prefix("module.backbone.", student),
        "teacher": add_prefix("backbone.", state) | {"head.mlp.0.weight": torch.ones(2)},
        "optimizer": {"state": {0: {"exp_avg": torch.ones(2)}}},
        "args": argparse.Namespace(lr=np.float64(0.1), output=Path("out")),
        "epoch": 3,
        "random_state": np.random.RandomState(0).get_state(),
    }


@pytest.mark.parametrize(
    "wrap",
    [
        make_dino_checkpoint,
        lambda state: {"teacher": add_prefix("backbone.", chunk_blocks(state))},
        lambda state: {"state_dict": add_prefix("module.", state), "epoch": 1},
        lambda state: add_prefix("module.", state),
    ],
)
def test_load_with_training_checkpoint_gives_same_encoder(wrap, encoder, tmp_path):
    state = load_file(encoder / "model.safetensors")
    torch.save(wrap(state), tmp_path / "checkpoint.pth")
    loaded = vit.load(encoder, tmp_path / "checkpoint.pth")
    assert vit.hash_weights(loaded) == vit.hash_weights(vit.load(encoder))
    vit.save(loaded, tmp_path / "saved.safetensors")
    assert load_file(tmp_path / "saved.safetensors").keys() == state.keys()


def test_load_with_two_unnamed_encoders_names_both(encoder, tmp_path):
    state = load_file(encoder / "model.safetensors")
    torch.save({"online": state, "momentum": state}, tmp_path / "checkpoint.pth")
    with pytest.raises(vit.CheckpointError, match="several encoders: online., momentum."):
        vit.load(encoder, tmp_path / "checkpoint.pth")


@pytest.mark.slow
def test_load_with_dinov3_or_clip_names_architecture(encoder, tmp_path):
    import timm
    import transformers

    options = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    options["num_attention_heads"] = 2
    models = [
        ("DINOv3", transformers.DINOv3ViTModel(transformers.DINOv3ViTConfig(**options))),
        ("CLIP", transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**options))),
        ("DINOv3", timm.create_model("vit_small_patch16_dinov3", depth=1)),
        ("CLIP", timm.create_model("vit_base_patch16_clip_224", depth=1)),
    ]
    shutil.copy(encoder / "config.json", tmp_path)
    for architecture, model in models:
        torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
        with pytest.raises(vit.CheckpointError, match=f"architecture of {architecture}"):
            vit.load(tmp_path)
