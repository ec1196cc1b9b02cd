"""Read a slide's metadata, patches and low-resolution overview.

Coordinates and lengths are in level-0 pixels unless stated otherwise. No ICC profile is applied,
and unscanned areas are white.
"""

import math
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice, product

import numpy as np
import openslide
import torch
import torch.nn.functional as F

from data import MAX_MPP, MIN_MPP, InputError, prefetch_in_threads
from slides import tiff
from slides.prefetch import prefetch_in_processes

OVERVIEW_PATCH_SIDE = 8  # overview pixels along one side of a patch
BLOCK_SIDE = 2048  # each task reads a block of this side, so adjacent patches share decoded tiles
BATCH_SIZE = 64  # patches per batch of `read_patches`
MIN_PATCHES_FOR_MULTIPROCESSING = 1000
TIFF_VENDORS = ("aperio", "generic-tiff", "")  # formats that are a regular grid of TIFF tiles

Point = tuple[int, int]  # (x, y)


@dataclass(frozen=True)
class Slide:
    """A slide's metadata. It holds no file handle, so it can be sent to another process."""

    path: str
    mpp: float  # microns per level-0 pixel
    sizes: tuple[tuple[int, int], ...]  # (width, height) of each level
    downsamples: tuple[float, ...]  # of each level, relative to level 0
    bounds: tuple[int, int, int, int]  # (x, y, width, height) of the scanned area
    quickhash: str = ""  # OpenSlide's content hash
    series: str = ""  # the DICOM series UID, shared by all files of one slide
    vendor: str = ""  # OpenSlide's name for the format; empty if only tifffile reads it

    def compute_patch_side(self, microns: float) -> int:
        """Convert a patch's side from `microns` to level-0 pixels.

        Raises:
            InputError: the side is under `OVERVIEW_PATCH_SIDE` pixels.
        """
        side = microns / self.mpp
        if side < OVERVIEW_PATCH_SIDE:
            raise InputError(
                f"in {self.path}, a patch of {microns:g} microns is under {OVERVIEW_PATCH_SIDE} "
                f"pixels. Check its mpp (got {self.mpp:g})"
            )
        return round(side)

    def select_level(self, side: int, size: int) -> int:
        """Return the coarsest level at which `side` level-0 pixels span `size` pixels, or 0."""
        min_size = 0.98 * size  # tolerates rounding in the pyramid's dimensions
        levels = [i for i, factor in enumerate(self.downsamples) if side / factor >= min_size]
        return max(levels, default=0)


def open_slide(path: str, mpp: float | None = None) -> Slide:
    """Read a slide's metadata.

    Args:
        path: a file that OpenSlide or tifffile supports.
        mpp: microns per level-0 pixel. If given, it overrides the file's value.

    Raises:
        InputError: the file is missing, corrupt or unsupported, or `mpp` is None and the file
            states no plausible resolution.
    """
    if not os.path.isfile(path):
        raise InputError(f"{path} does not exist")
    properties, sizes, downsamples = _read_openslide_metadata(path)
    vendor = properties.get("openslide.vendor", "")
    mpp_x = float(properties.get("openslide.mpp-x", 0))
    mpp_y = float(properties.get("openslide.mpp-y", 0))
    resolutions = [(mpp_x, mpp_y)]  # in order of preference

    if vendor in TIFF_VENDORS:
        pages, tiff_resolution = tiff.read_pyramid(path)
        if pages[0].is_tiled and pages[0].dtype == np.uint16:  # OpenSlide keeps the high bytes
            tiff.validate_deep_tiles(path, pages[0])
        tiff_sizes = tuple((page.imagewidth, page.imagelength) for page in pages)
        # OpenSlide may fail to open the file, select a label image, or miss levels in SubIFDs.
        is_same_image = sizes[:1] == tiff_sizes[:1]
        has_missed_levels = bool(pages[0].subifds) and len(tiff_sizes) > len(sizes)
        if not is_same_image:
            resolutions = [tiff_resolution]
        elif vendor != "aperio":
            resolutions.append(tiff_resolution)
        has_wrong_colours = any(tiff.has_wrong_colour_tag(page) for page in pages)
        if has_wrong_colours:  # features that were read through OpenSlide must not be reused
            properties.pop("openslide.quickhash-1", None)
        if not is_same_image or has_missed_levels or has_wrong_colours:
            tiff.TiffTileReader(path, pages[0])  # raises now if the pixels cannot be decoded
            vendor = ""
            sizes = tiff_sizes
            downsamples = tuple((sizes[0][0] / w + sizes[0][1] / h) / 2 for w, h in sizes)

    return Slide(
        path=path,
        mpp=mpp or _select_mpp(path, resolutions),
        sizes=sizes,
        downsamples=downsamples,
        bounds=(
            int(properties.get("openslide.bounds-x", 0)),
            int(properties.get("openslide.bounds-y", 0)),
            int(properties.get("openslide.bounds-width", sizes[0][0])),
            int(properties.get("openslide.bounds-height", sizes[0][1])),
        ),
        quickhash=properties.get("openslide.quickhash-1", ""),
        series=properties.get("dicom.SeriesInstanceUID", ""),
        vendor=vendor,
    )


def _read_openslide_metadata(
    path: str,
) -> tuple[dict[str, str], tuple[tuple[int, int], ...], tuple[float, ...]]:
    """Return the properties, level sizes and downsamples; all empty if tifffile should be tried."""
    try:
        with openslide.OpenSlide(path) as handle:
            return dict(handle.properties), handle.level_dimensions, handle.level_downsamples
    except openslide.OpenSlideError as error:
        vendor = openslide.OpenSlide.detect_format(path) or ""
        # A .vsi file is a valid TIFF, but it contains only preview images.
        if vendor not in TIFF_VENDORS or path.lower().endswith(".vsi"):
            raise InputError(f"cannot open {path} ({error}). {tiff.CONVERSION_HINT}") from None
        return {}, (), ()


def _select_mpp(path: str, resolutions: list[tuple[float, float]]) -> float:
    """Return the x value of the first (x, y) resolution that is in range and has square pixels."""
    for mpp_x, mpp_y in resolutions:
        is_square = mpp_y == 0 or math.isclose(mpp_x, mpp_y, rel_tol=0.05)  # 0 means unstated
        if MIN_MPP <= mpp_x <= MAX_MPP and is_square:
            return mpp_x
    mpp_x, mpp_y = resolutions[-1]
    stated = f"an implausible {mpp_x:.4g} x {mpp_y:.4g}" if mpp_x else "no"
    raise InputError(
        f"{path} states {stated} microns per pixel. Set the true value in the table's mpp column"
    )


class SlideReader:
    """Thread-safe reader of square regions from one pyramid level.

    Args:
        slide: the result of `open_slide`.
        level: an index into `slide.sizes`.
        direct: decode TIFF tiles with tifffile where that matches OpenSlide, which is slower.
            A slide with no `vendor` is always decoded with tifffile.
    """

    def __init__(self, slide: Slide, level: int, direct: bool = True) -> None:
        self.slide = slide
        self.level = level
        self.downsample = slide.downsamples[level]
        self._thread_state = threading.local()  # holds each thread's OpenSlide handle

        self.tile_reader: tiff.TiffTileReader | None = None
        if not slide.vendor:
            pages, _ = tiff.read_pyramid(slide.path)
            self.tile_reader = tiff.TiffTileReader(slide.path, pages[level])
        elif direct and slide.vendor in TIFF_VENDORS:
            with suppress(InputError, tiff.CorruptTileError, openslide.OpenSlideError):
                self.tile_reader = self._open_verified_tile_reader()

        block_side = BLOCK_SIDE
        if self.tile_reader is not None:
            block_side = min(block_side, self.tile_reader.max_block_height)
        self.block_side = block_side * self.downsample  # in level-0 pixels

    def read_region(self, x: int, y: int, side: int, size: int, mode: str) -> torch.Tensor | None:
        """Read the square of `side` level-0 pixels whose top left corner is (x, y).

        Returns:
            uint8 (3, size, size), resized with the interpolation `mode`, or None if every
            available backend reports a corrupt tile.
        """
        backends = []
        if self.tile_reader is not None:
            backends.append(self.tile_reader.read_region)
        if self.slide.vendor:
            backends.append(self._read_with_openslide)

        level_x, level_y, level_side = (round(value / self.downsample) for value in (x, y, side))
        for read_pixels in backends:
            try:
                rgb = read_pixels(level_x, level_y, level_side)
            except (tiff.CorruptTileError, openslide.OpenSlideError):
                continue
            pixels = torch.from_numpy(rgb)[None].permute(0, 3, 1, 2)  # channels-last is fastest
            return F.interpolate(pixels, (size, size), mode=mode, antialias=True)[0]
        return None

    def release_handle(self) -> None:
        """Close the calling thread's OpenSlide handle. The next read opens a new one."""
        self._thread_state.handle = None

    def _read_with_openslide(self, x: int, y: int, side: int) -> np.ndarray:
        """Return uint8 (side, side, 3). All arguments are in this level's pixels."""
        handle = getattr(self._thread_state, "handle", None) or openslide.OpenSlide(self.slide.path)
        # After one error a handle fails every later read, so it is cached only on success.
        self._thread_state.handle = None
        location = (round(x * self.downsample), round(y * self.downsample))
        rgba = handle.read_region(location, self.level, (side, side))
        self._thread_state.handle = handle
        return tiff.composite_on_white(np.array(rgba))

    def _open_verified_tile_reader(self) -> tiff.TiffTileReader | None:
        """Return a tifffile reader for this level, or None if it may differ from OpenSlide."""
        pages, _ = tiff.read_pyramid(self.slide.path)
        pages = pages[: self.level + 1]
        tile_reader = tiff.TiffTileReader(self.slide.path, pages[-1], strict=True)
        # Aperio stores invalid pixels in the levels above an empty tile. OpenSlide reconstructs
        # them from the finer level.
        if self.slide.vendor == "aperio" and self.level > 0:
            if any(0 in page.databytecounts for page in pages):
                return None
        if (tile_reader.width, tile_reader.height) != self.slide.sizes[self.level]:
            return None
        corner = tile_reader.read_region(0, 0, 64)
        if not np.allclose(corner, self._read_with_openslide(0, 0, 64), atol=1):
            return None
        return tile_reader


def read_patches(
    slide: Slide,
    coords: np.ndarray,
    side: int,
    size: int,
    mode: str = "bilinear",
    workers: int | None = None,
    direct: bool = True,
    fork: bool = False,
) -> Iterator[tuple[np.ndarray, torch.Tensor]]:
    """Read patches in parallel. Patches that overlap a corrupt tile are skipped.

    Args:
        slide: the result of `open_slide`.
        coords: (patch_count, 2), the (x, y) of each patch's top left corner.
        side: a patch's side in level-0 pixels.
        size: a patch's side after resizing.
        mode: the interpolation mode of `torch.nn.functional.interpolate`.
        workers: the number of threads or processes. The default follows torch's thread count.
        direct: see `SlideReader`.
        fork: on Linux, read a large slide in processes. Threads share the GIL, and are too slow
            to saturate a GPU.

    Yields:
        Coordinates (n, 2) and uint8 pixels (n, 3, size, size), with n <= `BATCH_SIZE`. Patches
        are ordered by block, which may differ from the order of `coords`.
    """
    reader = SlideReader(slide, slide.select_level(side, size), direct)
    patches_per_side = min(8, max(1, round(reader.block_side / side)))
    blocks = _group_into_blocks(coords, side * patches_per_side)

    def read_block(block: list[Point]) -> list[tuple[Point, np.ndarray]]:
        patches = []
        for x, y in block:
            pixels = reader.read_region(x, y, side, size, mode)
            if pixels is not None:
                patches.append(((x, y), pixels.permute(1, 2, 0).numpy()))  # no copy: channels-last
        return patches

    can_fork = fork and sys.platform == "linux"
    # Strips are as wide as the slide, so every process would decode every strip.
    has_strips = reader.tile_reader is not None and not reader.tile_reader.is_tiled
    if can_fork and len(coords) >= MIN_PATCHES_FOR_MULTIPROCESSING and not has_strips:
        reader.release_handle()  # forked processes would share its file offset
        block_results = prefetch_in_processes(read_block, blocks, (size, size, 3), workers)
    else:
        block_results = prefetch_in_threads(read_block, blocks, workers)

    patches = chain.from_iterable(block_results)
    while batch := list(islice(patches, BATCH_SIZE)):
        batch_coords = np.array([point for point, _ in batch])
        # Stack with NumPy: torch's thread pool would busy-wait and slow the decoding threads.
        batch_pixels = np.stack([pixels for _, pixels in batch])  # (n, size, size, 3)
        yield batch_coords, torch.from_numpy(batch_pixels).permute(0, 3, 1, 2)


def _group_into_blocks(coords: np.ndarray, block_side: int) -> list[list[Point]]:
    """Group `coords` (n, 2) by the square block that contains them, in row-major block order."""
    blocks: dict[tuple[int, int], list[Point]] = {}
    for x, y in coords.tolist():
        blocks.setdefault((y // block_side, x // block_side), []).append((x, y))
    return [blocks[key] for key in sorted(blocks)]


def read_overview(slide: Slide, side: int, workers: int | None = None) -> tuple[np.ndarray, int]:
    """Read the whole slide at `OVERVIEW_PATCH_SIDE` pixels per patch, one block at a time.

    Args:
        slide: the result of `open_slide`.
        side: a patch's side in level-0 pixels.
        workers: the number of threads. The default follows torch's thread count.

    Returns:
        The uint8 overview (h, w, 3), and the number of unreadable patches, which are white in it.
    """
    reader = SlideReader(slide, slide.select_level(side, OVERVIEW_PATCH_SIDE))
    fallback_reader = SlideReader(slide, 0, direct=False)
    column_count, row_count = (math.ceil(length / side) for length in slide.sizes[0])
    patches_per_side = max(1, min(max(column_count, row_count), int(reader.block_side / side)))
    shape = (row_count * OVERVIEW_PATCH_SIDE, column_count * OVERVIEW_PATCH_SIDE, 3)
    overview = np.full(shape, 255, np.uint8)

    def fill_square(source: SlideReader, row: int, column: int, length: int) -> bool:
        """Fill a square of `length` x `length` patches, and return whether it was readable."""
        size = length * OVERVIEW_PATCH_SIDE
        # Resize to a multiple of `size` and then average: one wide bilinear filter blurs edges.
        oversampling = max(1, min(4, int(side / source.downsample / OVERVIEW_PATCH_SIDE)))
        x, y = column * side, row * side
        pixels = source.read_region(x, y, length * side, size * oversampling, "bilinear")
        if pixels is None:
            return False
        rgb = F.avg_pool2d(pixels.float(), oversampling).round().permute(1, 2, 0).numpy()
        top, left = row * OVERVIEW_PATCH_SIDE, column * OVERVIEW_PATCH_SIDE
        destination = overview[top : top + size, left : left + size]
        destination[:] = rgb[: destination.shape[0], : destination.shape[1]]
        return True

    def fill_block(corner: tuple[int, int]) -> int:
        """Fill one block, patch by patch if it is corrupt, and count its unreadable patches."""
        row_start, column_start = corner
        if fill_square(reader, row_start, column_start, patches_per_side):
            return 0
        rows = range(row_start, min(row_start + patches_per_side, row_count))
        columns = range(column_start, min(column_start + patches_per_side, column_count))
        unreadable_count = 0
        for row, column in product(rows, columns):
            if fill_square(reader, row, column, 1):
                continue
            if not fill_square(fallback_reader, row, column, 1):
                unreadable_count += 1
        return unreadable_count

    row_starts = range(0, row_count, patches_per_side)
    column_starts = range(0, column_count, patches_per_side)
    corners = list(product(row_starts, column_starts))
    unreadable_count = sum(prefetch_in_threads(fill_block, corners, workers))
    return overview, unreadable_count
