"""Synthetic inputs for benchmarks and tests: patch datasets, and slides that repeat one image."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from inputs import demo

POOL_SIZE = 64  # simulated images per hospital, from which all its patches are cropped
BACKGROUND_COLOUR = (243, 243, 243)


def write_patches(root: Path, hospitals: Sequence[str], count: int, side: int) -> list[Path]:
    """Write random crops of simulated images to root/<hospital>/<label>/<index>.jpg.

    Args:
        root: the output directory.
        hospitals: directory names. Each takes the next style in `demo.HOSPITALS`.
        count: patches per hospital. They alternate between the two classes.
        side: a patch's side in pixels.

    Returns:
        The paths, in the order written.
    """
    rng = np.random.default_rng(0)
    paths = []
    for hospital, style in zip(hospitals, demo.HOSPITALS):
        pool = [
            demo.simulate_patch(style, index % 2, rng) for index in range(min(count, POOL_SIZE))
        ]
        for index in range(count):
            path = root / hospital / demo.CLASSES[index % 2] / f"{index}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            x, y = rng.uniform(0, 32, 2)  # a 96-pixel crop of a 128-pixel image
            pool[index % POOL_SIZE].resize((side, side), box=(x, y, x + 96, y + 96)).save(path)
            paths.append(path)
    return paths


def write_slide(
    path: Path,
    image: Image.Image,
    size: Sequence[int],
    mpp: float,
    downsamples: Sequence[int] = (1,),
    tile: int = 240,
    tissue: Sequence[int] | None = None,
) -> Path:
    """Write an Aperio-style JPEG pyramid that repeats `image`, and return `path`.

    Args:
        path: the output file.
        image: the texture. At each level it is resized to a whole number of tiles.
        size: (width, height) of level 0.
        mpp: microns per level-0 pixel.
        downsamples: one factor per level.
        tile: a tile's side in pixels.
        tissue: (width, height) of the top left area that `image` fills, in level-0 pixels. The
            rest is background. The default is the whole slide.
    """
    with tifffile.TiffWriter(path, bigtiff=True) as writer:
        for downsample in downsamples:
            width, height = (int(length / downsample) for length in size)
            tissue_size = [length / downsample for length in tissue or size]
            texture_tiles = _encode_texture(image, downsample, tile)
            writer.write(
                _iterate_tiles(texture_tiles, (width, height), tissue_size, tile),
                shape=(height, width, 3),
                dtype=np.uint8,
                tile=(tile, tile),
                compression="jpeg",
                photometric="ycbcr",
                subsampling=(2, 2),
                description=f"Aperio Image Library (simulated)\n{width}x{height}|MPP = {mpp}",
                metadata=None,
            )
    return path


def _encode_texture(image: Image.Image, downsample: int, tile_side: int) -> list[list[bytes]]:
    """Resize `image` to a whole number of tiles, and return them as JPEGs, by row and column."""
    column_count = max(1, round(image.width / downsample / tile_side))
    row_count = max(1, round(image.height / downsample / tile_side))
    texture = image.resize((column_count * tile_side, row_count * tile_side))
    rows = []
    for y in range(0, texture.height, tile_side):
        boxes = [(x, y, x + tile_side, y + tile_side) for x in range(0, texture.width, tile_side)]
        rows.append([_encode_jpeg(texture.crop(box)) for box in boxes])
    return rows


def _iterate_tiles(
    texture_tiles: list[list[bytes]],
    size: tuple[int, int],
    tissue_size: Sequence[float],
    tile_side: int,
) -> Iterator[bytes]:
    """Yield one level's JPEG tiles in row-major order. Sizes are in that level's pixels."""
    width, height = size
    tissue_width, tissue_height = tissue_size
    background_tile = _encode_jpeg(Image.new("RGB", (tile_side, tile_side), BACKGROUND_COLOUR))
    for y in range(0, height, tile_side):
        texture_row = texture_tiles[y // tile_side % len(texture_tiles)]
        for x in range(0, width, tile_side):
            if x < tissue_width and y < tissue_height:
                yield texture_row[x // tile_side % len(texture_row)]
            else:
                yield background_tile


def _encode_jpeg(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=75, subsampling=2)
    return buffer.getvalue()
