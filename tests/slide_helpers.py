"""Helpers that write, corrupt and read slides for the tests."""

import imagecodecs
import numpy as np
import tifffile
import torch
from helpers import write_table
from PIL import Image
from safetensors.torch import save_file

from slides import reader
from slides.annotations import build_annotations, find_class_names
from slides.geojson import read_features
from slides.tissue import build_patch_grid

TISSUE_COLOUR = (205, 120, 190)
BACKGROUND_COLOUR = (243, 243, 243)


def make_tissue_image(side=480, seed=0):
    """Return a square image of smoothed noise around TISSUE_COLOUR."""
    noise = np.random.default_rng(seed).normal(TISSUE_COLOUR, 18, (side // 8, side // 8, 3))
    image = Image.fromarray(noise.clip(0, 255).astype(np.uint8))
    return image.resize((side, side), Image.Resampling.BICUBIC)


def make_grid_coords(column_count, row_count, side):
    """Return the (x, y) of every patch of a full grid, in row-major order, as (n, 2)."""
    return np.argwhere(np.ones((row_count, column_count)))[:, ::-1] * side


def write_tiff(path, levels, mpp, **options):
    """Write the images in `levels` as a tiled pyramid, uncompressed by default. Return its path."""
    options = {"resolution": (1e4 / mpp, 1e4 / mpp), "resolutionunit": "CENTIMETER"} | options
    with tifffile.TiffWriter(path) as file:
        for index, level in enumerate(levels):
            file.write(np.asarray(level), tile=(128, 128), subfiletype=int(index > 0), **options)
    return str(path)


def write_bags(directory, flip_target_labels=False):
    """Write feature files of width 16, alternately .safetensors and .pt, and return their table.

    Hospital A has 12, of which 3 are positive. B has 20, of which 10 are. In a positive bag, the
    first 7 of 30 or more rows are shifted.
    """
    generator = torch.Generator().manual_seed(0)
    rows = []
    for hospital, labels in {"A": [0] * 9 + [1] * 3, "B": [0, 1] * 10}.items():
        for index, label in enumerate(labels):
            bag = torch.randn(30 + index, 16, generator=generator)
            bag[:7, :4] += 4 * label
            if index % 2:
                filename = f"{hospital}{index}.pt"
                torch.save(bag, directory / filename)
            else:
                filename = f"{hospital}{index}.safetensors"
                save_file({"features": bag.half()}, directory / filename)
            if flip_target_labels and hospital == "B":
                label = 1 - label
            rows.append([filename, hospital, ("no", "yes")[label]])
    return write_table(directory / "bags.csv", rows)


def corrupt_tile(path, tile_index):
    """Overwrite one level-0 tile with zero bytes."""
    with tifffile.TiffFile(path) as file:
        offset = file.pages[0].dataoffsets[tile_index]
        byte_count = file.pages[0].databytecounts[tile_index]
    with open(path, "rb+") as file:
        file.seek(offset)
        file.write(bytes(byte_count))


def remove_tile(path, tile_index):
    """Mark one level-0 tile as unscanned, by setting its offset and byte count to 0."""
    with tifffile.TiffFile(path, mode="r+") as file:
        for name in "TileByteCounts", "TileOffsets":
            tag = file.pages[0].tags[name]
            values = list(tag.value)
            values[tile_index] = 0
            tag.overwrite(values)


def read_tissue_patches(slide, microns=128, size=64, **options):
    """Return the coordinates (n, 2) and pixels (n, 3, size, size) of all readable patches."""
    grid = build_patch_grid(slide, microns)
    coords, pixels = zip(*reader.read_patches(slide, grid.coords, grid.side, size, **options))
    return np.concatenate(coords), torch.cat(pixels).numpy()


def read_single_patch(slide, x, y, side, size):
    """Return one patch as (size, size, 3)."""
    _, pixels = next(reader.read_patches(slide, np.array([[x, y]]), side, size))
    return pixels[0].permute(1, 2, 0).numpy()


def read_level_zero(slide, side=256, **options):
    """Assemble level 0 from unscaled patches, as (h, w, 3). A skipped patch is black."""
    width, height = slide.sizes[0]
    coords = np.array([(x, y) for y in range(0, height, side) for x in range(0, width, side)])
    image = np.zeros((height + side, width + side, 3), np.uint8)
    for batch_coords, pixels in reader.read_patches(slide, coords, side, side, **options):
        for (x, y), patch in zip(batch_coords, pixels):
            image[y : y + side, x : x + side] = patch.permute(1, 2, 0)
    return image[:height, :width]


def record_calls(monkeypatch, owner, name):
    """Wrap the function `owner.name`, and return a list of each call's positional arguments."""
    calls = []
    function = getattr(owner, name)

    def record_call(*args, **kwargs):
        calls.append(args)
        return function(*args, **kwargs)

    monkeypatch.setattr(owner, name, record_call)
    return calls


def read_annotations(path, slide):
    """The annotations of a cohort of one slide."""
    features = read_features(path)
    return build_annotations(features, find_class_names(features), path, slide)


def write_ycbcr_tagged_rgb(path, rgb, subsampling, has_jfif):
    """Write an Aperio slide whose JPEG tiles hold YCbCr, with the tag for RGB. Return its path."""
    tiles = []
    for x, y in make_grid_coords(rgb.shape[1] // 256, rgb.shape[0] // 256, 256):
        tile = rgb[y : y + 256, x : x + 256].copy()
        encoded = imagecodecs.jpeg8_encode(tile, level=95, subsampling=subsampling)
        tiles.append(encoded if has_jfif else encoded[:2] + encoded[20:])
    options = {"compression": "jpeg", "photometric": "ycbcr", "tile": (256, 256), "metadata": None}
    options["description"] = "Aperio Image Library\r\n|MPP = 0.5"
    tifffile.imwrite(path, iter(tiles), shape=rgb.shape, dtype="u1", **options)
    with tifffile.TiffFile(path, mode="r+b") as file:
        file.pages[0].tags["PhotometricInterpretation"].overwrite(tifffile.PHOTOMETRIC.RGB)
    return str(path)
