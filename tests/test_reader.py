"""Reading slides: resolution, pixels, corrupt tiles, parallelism and file formats."""

import multiprocessing
import shutil
import sys
import tracemalloc
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import openslide
import pytest
import tifffile
import torch
from helpers import SHARED, needs_data
from PIL import Image, ImageDraw
from slide_helpers import (
    TISSUE_COLOUR,
    corrupt_tile,
    make_tissue_image,
    read_level_zero,
    read_single_patch,
    read_tissue_patches,
    record_calls,
    remove_tile,
    write_tiff,
)

from bench.synthetic import write_slide
from data import InputError
from slides import reader, tiff
from slides.reader import SlideReader, open_slide, read_overview
from slides.tissue import build_patch_grid

REAL_SLIDES = SHARED / "slides"
INTERIOR_TILE_INDEX = 10  # in the `slide` fixture: x from 480 to 720, y from 240 to 480


@pytest.fixture
def slide(tmp_path):
    path = write_slide(tmp_path / "a.svs", make_tissue_image(), (1900, 1300), 0.5, (1, 4))
    return open_slide(str(path))


@pytest.fixture
def corrupt_slide(slide, tmp_path):
    """A copy of `slide` with one corrupt tile."""
    path = shutil.copy(slide.path, tmp_path / "b.svs")
    corrupt_tile(path, INTERIOR_TILE_INDEX)
    return open_slide(str(path))


@needs_data
@pytest.mark.parametrize(
    "name, cause", [("tcga-cr-7395-01a-01-ts1.svs", "no microns"), ("boxes.tiff", "implausible")]
)
def test_open_slide_without_plausible_resolution_requires_mpp(name, cause):
    with pytest.raises(InputError, match=f"{name}.*{cause}.*mpp column"):
        open_slide(str(REAL_SLIDES / name))
    assert open_slide(str(REAL_SLIDES / name), 0.25).mpp == 0.25


def test_open_slide_with_screen_dpi_raises(tmp_path):
    path = write_tiff(tmp_path / "dpi.tiff", [make_tissue_image()], 25400 / 72)
    with pytest.raises(InputError, match="implausible 352.8"):
        open_slide(path)


def test_open_slide_with_mpp_overrides_stored_resolution(slide):
    assert open_slide(slide.path, 0.25).compute_patch_side(128) == 512


@pytest.mark.parametrize("mpp, downsample", [(0.23, 4), (0.263, 2), (0.5, 4), (0.125, 3.999)])
def test_read_patches_at_any_resolution_has_same_field_of_view(tmp_path, mpp, downsample):
    """A dark 64-micron square at the centre of the second patch covers a quarter of its area."""
    image = Image.new("RGB", (round(256 / mpp),) * 2, TISSUE_COLOUR)
    ImageDraw.Draw(image).rectangle([x / mpp for x in (160, 32, 224, 96)], fill=(110, 40, 150))
    downsampled = image.resize((round(image.width / downsample),) * 2)
    slide = open_slide(write_tiff(tmp_path / "a.tiff", [image, downsampled], mpp))
    coords, pixels = read_tissue_patches(slide, size=224)
    assert np.allclose(coords[1] * mpp, (128, 0), atol=0.3)
    rows, columns = np.nonzero(pixels[1, 0] < 158)
    extent = [rows.min(), rows.max(), columns.min(), columns.max()]
    assert np.allclose(extent, [56, 167, 56, 167], atol=1.5)
    expected_level = 1 if mpp * downsample < 0.6 else 0
    assert slide.select_level(slide.compute_patch_side(128), 224) == expected_level


def test_read_patches_transparent_or_out_of_bounds_area_is_background(tmp_path):
    rgba = np.zeros((300, 600, 4), np.uint8)
    rgba[:, 256:] = (*TISSUE_COLOUR, 255)
    slide = open_slide(write_tiff(tmp_path / "a.tiff", [rgba], 0.5, extrasamples=["assocalpha"]))
    coords, pixels = read_tissue_patches(slide)
    assert coords[:, 0].min() == 256
    edge_patch = pixels[coords.tolist().index([512, 0])]
    assert (edge_patch[:, :, 30:] == 255).all()
    assert np.abs(edge_patch[:, 5, 5] - np.array(TISSUE_COLOUR)).max() <= 1


@pytest.mark.parametrize(
    "name", ["synthetic", pytest.param("CMU-1-Small-Region.svs", marks=needs_data)]
)
def test_read_patches_with_direct_decoding_matches_openslide(slide, name):
    if name != "synthetic":
        slide = open_slide(str(REAL_SLIDES / name))
    assert SlideReader(slide, 0).tile_reader is not None
    coords, pixels = read_tissue_patches(slide, size=224)
    openslide_coords, openslide_pixels = read_tissue_patches(slide, size=224, direct=False)
    assert np.array_equal(coords, openslide_coords)
    assert np.abs(pixels.astype(int) - openslide_pixels).max() <= 1

    side = slide.compute_patch_side(128)
    with openslide.OpenSlide(slide.path) as handle:
        region = handle.read_region(coords[5].tolist(), 0, (side, side)).convert("RGB")
    expected = np.asarray(region.resize((224, 224), Image.Resampling.BILINEAR)).transpose(2, 0, 1)
    assert np.abs(pixels[5].astype(int) - expected).max() <= 2


@pytest.mark.parametrize("direct", [True, False])
def test_read_patches_with_corrupt_tile_skips_only_its_patches(slide, corrupt_slide, direct):
    all_coords, all_pixels = read_tissue_patches(slide, size=224)
    coords, pixels = read_tissue_patches(corrupt_slide, size=224, direct=direct, workers=1)
    is_intact = [not (x in (256, 512) and y in (0, 256)) for x, y in all_coords.tolist()]
    assert np.array_equal(coords, all_coords[is_intact])
    assert np.abs(pixels.astype(int) - all_pixels[is_intact]).max() <= 1


def test_read_overview_without_pyramid_reads_bounded_blocks(tmp_path, monkeypatch):
    path = tmp_path / "flat.svs"
    write_slide(path, make_tissue_image(), (9000, 7000), 0.5, tissue=(2400, 2400))
    calls = record_calls(monkeypatch, SlideReader, "read_region")
    assert 81 <= len(build_patch_grid(open_slide(str(path)), 128).coords) <= 100
    assert max(side for _self, _x, _y, side, _size, _mode in calls) <= reader.BLOCK_SIDE


def test_read_patches_with_many_threads_matches_one_thread(slide):
    expected_coords, expected_pixels = read_tissue_patches(slide, workers=1)
    coords, pixels = read_tissue_patches(slide, workers=5)
    assert np.array_equal(coords, expected_coords)
    assert np.array_equal(pixels, expected_pixels)


@pytest.mark.slow
def test_build_patch_grid_in_spawned_process_matches_parent(slide):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        grid = pool.submit(build_patch_grid, slide, 128).result()
    expected_coords, _ = read_tissue_patches(slide)
    assert np.array_equal(grid.coords, expected_coords)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks only on Linux")
@pytest.mark.parametrize("direct", [True, False])
def test_read_patches_in_forked_processes_matches_threads(corrupt_slide, direct, monkeypatch):
    rng_state = torch.get_rng_state()
    monkeypatch.setattr(reader, "BLOCK_SIDE", 128)  # many more blocks than ring buffer slots
    monkeypatch.setattr(reader, "MIN_PATCHES_FOR_MULTIPROCESSING", 0)
    calls = record_calls(monkeypatch, reader, "prefetch_in_processes")
    options = {"microns": 32, "direct": direct}
    expected_coords, expected_pixels = read_tissue_patches(corrupt_slide, **options)
    assert len(calls) == 0
    coords, pixels = read_tissue_patches(corrupt_slide, fork=True, workers=2, **options)
    assert len(calls) == 1
    assert len(coords) > 128
    assert np.array_equal(coords, expected_coords)
    assert np.array_equal(pixels, expected_pixels)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert not multiprocessing.active_children()


# ---- File formats --------------------------------------------------------------------------------

# Options of tifffile.imwrite. All state 0.5 microns per pixel.
RESOLUTION = {"resolution": (20000, 20000), "resolutionunit": "CENTIMETER"}
OME_RESOLUTION = {
    "ome": True,
    "metadata": {"PhysicalSizeX": 500, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 0.5},
}
PLANAR = {"planarconfig": "separate"}
WEBP = {"compression": "webp", "compressionargs": {"lossless": True, "method": 0}}
JPEG_2000 = {"compression": "jpeg2000", "compressionargs": {"reversible": True}}
LZW_BIG_ENDIAN = {"compression": "lzw", "predictor": True, "byteorder": ">"}
LOSSLESS_FORMATS = {
    "one raw strip": RESOLUTION,
    "raw planes": RESOLUTION | PLANAR,
    "one deflated strip": RESOLUTION | {"compression": "zlib", "rowsperstrip": 9999},
    "lzw strips": RESOLUTION | LZW_BIG_ENDIAN | {"rowsperstrip": 7},
    "strips in planes": RESOLUTION | PLANAR | {"compression": "lzw", "rowsperstrip": 50},
    "webp": RESOLUTION | WEBP | {"tile": (128, 256)},
    "jpeg 2000": RESOLUTION | JPEG_2000 | {"tile": (256, 256)},
    "inches": {"resolution": (50800, 50800), "resolutionunit": "INCH"},
    "ome": OME_RESOLUTION | {"compression": "lzw", "tile": (128, 128), "bigtiff": True},
    "ome in planes": OME_RESOLUTION | PLANAR | {"compression": "zlib", "tile": (128, 128)},
}
LEICA_DESCRIPTION = """<scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
    <collection sizeX="2000000" sizeY="1000000"><barcode>YQ==</barcode><image>
    <creationDate>2020-01-01</creationDate><device model="a" version="1"/>
    <pixels><dimension sizeX="480" sizeY="480" r="0" ifd="0"/></pixels>
    <view sizeX="240000" sizeY="240000" offsetX="500000" offsetY="250000"/>
    <scanSettings><objectiveSettings><objective>20</objective></objectiveSettings>
    <illuminationSettings><numericalAperture>0.4</numericalAperture>
    <illuminationSource>brightfield</illuminationSource></illuminationSettings></scanSettings>
    </image></collection></scn>"""


@pytest.mark.parametrize("name", LOSSLESS_FORMATS)
def test_reader_with_lossless_tiff_returns_written_pixels_and_resolution(tmp_path, name):
    rgb = np.asarray(make_tissue_image(600))[:410]
    options = LOSSLESS_FORMATS[name]
    stored = rgb.transpose(2, 0, 1) if "planarconfig" in options else rgb
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="rgb", **options)
    slide = open_slide(str(tmp_path / "a.tif"))
    assert slide.mpp == pytest.approx(0.5)
    assert slide.bounds == (0, 0, 600, 410)
    assert np.array_equal(read_level_zero(slide, workers=3), rgb)
    assert len(build_patch_grid(slide, 128).coords) == 6


@pytest.mark.parametrize("options", [{"rowsperstrip": 32}, {"tile": (128, 128)}])
def test_read_patches_with_jpeg_strips_or_tiles_matches_pillow(tmp_path, options):
    path = tmp_path / "a.tif"
    rgb = np.asarray(make_tissue_image())
    tifffile.imwrite(path, rgb, compression="jpeg", **RESOLUTION, **options)
    with Image.open(path) as image:
        expected = np.asarray(image.convert("RGB"), int)
    assert np.abs(read_level_zero(open_slide(str(path))) - expected).max() <= 1


def test_open_slide_with_ome_pyramid_uses_subifds_and_openslide_hash(tmp_path):
    path = str(tmp_path / "a.ome.tif")
    options = {"tile": (128, 128), "photometric": "rgb"}
    metadata = {"PhysicalSizeX": 0.25, "PhysicalSizeY": 0.25}
    with tifffile.TiffWriter(path, ome=True) as file:
        file.write(np.asarray(make_tissue_image(1024)), subifds=2, metadata=metadata, **options)
        for downsample in 2, 4:  # the pixel value identifies the level that is read
            side = 1024 // downsample
            file.write(np.full((side, side, 3), downsample, np.uint8), subfiletype=1, **options)
        file.write(np.zeros((64, 64, 3), np.uint8), metadata={"Name": "label", "PhysicalSizeX": 4})
    slide = open_slide(path)
    assert slide.mpp == 0.25
    assert slide.downsamples == (1, 2, 4)
    assert (read_single_patch(slide, 512, 512, 512, 224) == 2).all()
    overview, _ = read_overview(slide, 512)
    assert (overview == 4).all()
    with openslide.OpenSlide(path) as handle:
        assert slide.quickhash == handle.properties.get("openslide.quickhash-1", "")


def test_open_slide_with_label_image_first_selects_scan(tmp_path):
    label = np.zeros((128, 128, 3), np.uint8)
    scan = np.asarray(make_tissue_image())
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as file:
        file.write(label, tile=(64, 64), metadata={"PhysicalSizeX": 4}, **RESOLUTION)
        file.write(scan, tile=(64, 64), metadata={"PhysicalSizeX": 0.25})
    slide = open_slide(str(tmp_path / "a.ome.tif"))
    assert slide.mpp == 0.25
    assert slide.sizes == ((480, 480),)
    assert np.array_equal(read_level_zero(slide), scan)


@needs_data
def test_reader_with_real_ome_tiff_requires_mpp_and_matches_pillow():
    path = str(REAL_SLIDES / "bfconvert_lzw.ome.tiff")
    with pytest.raises(InputError, match="states no microns"):
        open_slide(path)
    with Image.open(path) as image:
        assert np.array_equal(read_level_zero(open_slide(path, 0.5)), image)


@needs_data
def test_open_slide_with_real_unopenable_file_raises():
    with pytest.raises(InputError, match="unopenable.tiff.*Convert"):
        open_slide(str(REAL_SLIDES / "unopenable.tiff"), 0.5)


@needs_data
def test_build_patch_grid_with_real_corrupt_slide_counts_unreadable_patch():
    assert build_patch_grid(open_slide(str(REAL_SLIDES / "unreadable.svs")), 128).unreadable == 1


@needs_data
@pytest.mark.parametrize("name", ["tcga-cr-7395-01a-01-ts1.svs", "camelyon_jpeg.dcm"])
def test_reader_with_real_slide_matches_openslide(name):
    slide = open_slide(str(REAL_SLIDES / name), 0.5)
    with openslide.OpenSlide(slide.path) as handle:
        assert slide.quickhash == handle.properties["openslide.quickhash-1"]
        expected = np.asarray(handle.read_region((300, 400), 0, (256, 256)))[..., :3]
    assert np.array_equal(read_single_patch(slide, 300, 400, 256, 256), expected)


def test_open_slide_with_leica_offset_sets_bounds_to_scanned_area(tmp_path):
    options = {"description": LEICA_DESCRIPTION, "metadata": None}
    slide = open_slide(write_tiff(tmp_path / "a.scn", [make_tissue_image()], 0.5, **options))
    assert slide.bounds == (1000, 500, 480, 480)
    assert slide.sizes == ((4000, 2000),)
    expected_coords = [[1024, 512], [1280, 512], [1024, 768], [1280, 768]]
    assert build_patch_grid(slide, 128).coords.tolist() == expected_coords


@pytest.mark.parametrize("name", ["a.ome.tif", "a.qptiff"])
@pytest.mark.parametrize(
    "shape, dtype", [((3, 256, 256), "u1"), ((5, 256, 256), "u2"), ((256, 256), "u1")]
)
@pytest.mark.parametrize("tile", [None, (128, 128)])
def test_open_slide_with_fluorescence_raises(tmp_path, name, shape, dtype, tile):
    pixels = np.ones(shape, dtype)
    tifffile.imwrite(tmp_path / name, pixels, photometric="minisblack", tile=tile, **RESOLUTION)
    with pytest.raises(InputError, match=f"{name} is fluorescence"):
        open_slide(str(tmp_path / name))


def test_open_slide_with_unsupported_file_suggests_conversion(tmp_path, monkeypatch):
    invalid_content = b"not a slide" * 9
    for name in "a.isyntax", "a.kfb", "a.qptiff":
        (tmp_path / name).write_bytes(invalid_content)
    (tmp_path / "a.svs").write_bytes(b"II*\0" + invalid_content)  # TIFF's magic number
    rgb = np.asarray(make_tissue_image())
    tifffile.imwrite(tmp_path / "a.vsi", rgb, **RESOLUTION)
    tifffile.imwrite(tmp_path / "16_bit.tif", rgb.astype(np.uint16), **RESOLUTION)
    one_strip = {"compression": "zlib", "rowsperstrip": 480}
    tifffile.imwrite(tmp_path / "large_strip.tif", rgb, **one_strip, **RESOLUTION)
    monkeypatch.setattr(tiff, "CACHE_BYTES", 2**18)
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match=f"{path.name}.*Convert it"):
            open_slide(str(path))


def test_open_slide_with_truncated_file_raises(tmp_path):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, np.asarray(make_tissue_image()), **RESOLUTION)
    path.write_bytes(path.read_bytes()[:-999])
    with pytest.raises(InputError, match="a.tif is truncated"):
        open_slide(str(path))


@pytest.mark.parametrize("options", [{}, {"compression": "zlib", "rowsperstrip": 16}])
def test_read_overview_with_strips_decodes_each_once_in_bounded_memory(
    tmp_path, monkeypatch, options
):
    rgb = np.tile(np.array(TISSUE_COLOUR, np.uint8), (4096, 2048, 1))
    tifffile.imwrite(tmp_path / "a.tif", rgb, **RESOLUTION, **options)
    monkeypatch.setattr(tiff, "CACHE_BYTES", 2**22)
    calls = record_calls(monkeypatch, tiff, "_read_tile")
    slide = open_slide(str(tmp_path / "a.tif"))
    tracemalloc.start()
    overview, _ = read_overview(slide, 128, workers=2)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (overview == TISSUE_COLOUR).all()
    assert peak_bytes < rgb.nbytes / 3
    strip_indices = [index for *_, index in calls]
    assert len(strip_indices) == len(set(strip_indices)) > 1


def test_read_patches_above_empty_aperio_tile_matches_openslide(tmp_path):
    path = write_slide(tmp_path / "a.svs", make_tissue_image(), (1920, 1920), 0.25, (1, 2, 4))
    remove_tile(path, 3 * 8 + 3)  # row 3, column 3
    slide = open_slide(str(path))
    for level, size in enumerate((960, 480, 240)):
        with openslide.OpenSlide(path) as handle:
            expected = Image.new("RGBA", (size, size), "white")
            expected.alpha_composite(handle.read_region((480, 480), level, (size, size)))
        pixels = read_single_patch(slide, 480, 480, 960, size)
        assert np.abs(pixels - np.asarray(expected, int)[..., :3]).max() <= 1
        assert (pixels[size * 3 // 8, size * 3 // 8] == 255).all()


@pytest.mark.parametrize("compression, direct", [("jpeg", True), ("jpeg", False), ("webp", True)])
def test_read_patches_with_sparse_tiff_treats_missing_tiles_as_unscanned(
    tmp_path, compression, direct
):
    path = write_tiff(tmp_path / "a.tif", [make_tissue_image()], 0.5, compression=compression)
    expected = read_level_zero(open_slide(path))
    expected[:128, :128] = 255
    expected[128:256, 128:256] = 255
    for tile_index in 0, 5:
        remove_tile(path, tile_index)
    assert np.array_equal(read_level_zero(open_slide(path), direct=direct), expected)
    assert build_patch_grid(open_slide(path), 64).unreadable == 0


@pytest.mark.parametrize(
    "offset, invalid_bytes",
    [(-900, bytes(900)), (-2000, bytes(512)), (-2000, b"\xff\x35")],
    ids=["no end marker", "zero bytes", "invalid marker"],
)
def test_read_patches_with_partly_corrupt_jpeg_skips_same_patches_as_openslide(
    slide, offset, invalid_bytes
):
    with tifffile.TiffFile(slide.path) as file:
        page = file.pages[0]
        tile_end = page.dataoffsets[INTERIOR_TILE_INDEX] + page.databytecounts[INTERIOR_TILE_INDEX]
    with open(slide.path, "rb+") as file:
        file.seek(tile_end + offset)
        file.write(invalid_bytes)
    actual = read_level_zero(slide)
    assert np.array_equal(actual, read_level_zero(slide, direct=False))
    assert not actual[300, 600].any()


def test_build_patch_grid_with_corrupt_tile_and_no_fallback_skips_only_its_patch(tmp_path):
    # OpenSlide does not support WebP tiles.
    path = write_tiff(tmp_path / "a.tif", [make_tissue_image(512)], 0.5, compression="webp")
    corrupt_tile(path, 5)
    grid = build_patch_grid(open_slide(path), 64)
    assert grid.unreadable == 1
    assert len(grid.coords) == 15
    assert [128, 128] not in grid.coords.tolist()


@pytest.mark.parametrize(
    "alpha_type, rgba", [("assocalpha", (100, 20, 60, 128)), ("unassalpha", (200, 40, 120, 128))]
)
def test_read_patches_with_partial_transparency_composites_on_white(tmp_path, alpha_type, rgba):
    path = tmp_path / "a.tif"
    pixels = np.full((64, 64, 4), rgba, np.uint8)
    tifffile.imwrite(path, pixels, extrasamples=[alpha_type], **RESOLUTION)
    assert np.abs(read_level_zero(open_slide(str(path))) - np.array([227, 147, 187])).max() <= 1
