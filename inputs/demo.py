"""Simulated H&E-like hospitals, for a demo that needs no data. Nothing here is real tissue.

Classes differ in morphology: rings of small nuclei, against scattered large ones.
Hospitals differ in stain, blur and JPEG compression.
"""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from storage.filenames import SIMULATED_PREFIX
from storage.output_directory import OutputDirectory

CLASSES = ("benign", "tumour")
SETTINGS = {"model": "dino-s", "img_size": 112}
PATCHES_PER_CLASS = 80  # at each hospital
SLIDES_PER_CLASS = 6
PATCH_SIDE = 128  # px, at 1 micron per pixel
SLIDE_TILES = 8  # along each side
BACKGROUND_COLOUR = (243, 243, 243)


class Appearance(NamedTuple):
    haematoxylin: tuple[float, float, float]  # optical density in red, green and blue
    eosin: tuple[float, float, float]
    blur_radius: float
    jpeg_quality: int


HOSPITALS = {
    "h1": Appearance((0.95, 1.25, 0.55), (0.10, 0.62, 0.26), 0.4, 92),
    "h2": Appearance((1.50, 1.50, 0.60), (0.30, 0.50, 0.16), 1.8, 25),
    "h3": Appearance((0.62, 0.72, 0.36), (0.20, 0.52, 0.20), 1.3, 40),
    "h4": Appearance((0.70, 1.20, 0.70), (0.07, 0.85, 0.50), 0.5, 30),
    "h5": Appearance((1.10, 1.50, 0.85), (0.18, 0.80, 0.36), 1.5, 85),
    "h6": Appearance((0.60, 0.85, 0.40), (0.05, 0.34, 0.16), 0.9, 55),
}


def is_requested(names: Sequence[str]) -> bool:
    """Only the demo's own names, with none of them on disk, so it never hides a mistyped path."""
    return all(name in HOSPITALS and not Path(name).exists() for name in names)


def simulate_patch(hospital: str, label: int, rng: np.random.Generator) -> Image.Image:
    """Draw the concentrations of the two stains, then mix them by the Beer-Lambert law."""
    size = (PATCH_SIDE, PATCH_SIDE)
    nuclei = Image.new("L", size)
    eosin = Image.fromarray(rng.integers(120, 255, (20, 20), dtype=np.uint8)).resize(size)
    grade = rng.normal(0.3 + 0.4 * label, 0.08)  # from benign to tumour, with a little overlap

    def draw_nucleus(x: float, y: float, radius: float) -> None:
        a, b = radius * rng.uniform(0.75, 1.25, 2)
        intensity = int(rng.integers(170, 255))
        ImageDraw.Draw(nuclei).ellipse((x - a, y - b, x + a, y + b), fill=intensity)

    gland_count = max(0, round(6 - 6 * grade))
    for x, y in rng.uniform(0, PATCH_SIDE, (gland_count, 2)):
        r = rng.uniform(8, 15)
        ImageDraw.Draw(eosin).ellipse((x - r, y - r, x + r, y + r), fill=15)
        for angle in np.linspace(0, 2 * np.pi, int(1.2 * r), endpoint=False):
            draw_nucleus(x + (r + 3) * np.cos(angle), y + (r + 3) * np.sin(angle), 2.2)
    scattered_count = int(30 + 60 * max(grade, 0))
    for x, y in rng.uniform(0, PATCH_SIDE, (scattered_count, 2)):
        draw_nucleus(x, y, max(1.0, rng.normal(1.6 + 2.4 * grade, 0.5)))

    appearance = HOSPITALS[hospital]
    concentrations = np.stack([np.asarray(nuclei), np.asarray(eosin)], -1) / 255  # (h, w, 2)
    concentrations *= rng.uniform(0.85, 1.15, 2)
    concentrations *= rng.normal(1, 0.1, concentrations.shape)
    rgb = 245 * np.exp(-concentrations @ np.array([appearance.haematoxylin, appearance.eosin]))
    image = Image.fromarray(rgb.clip(0, 255).astype(np.uint8))
    return image.filter(ImageFilter.GaussianBlur(appearance.blur_radius))


def simulate_slide(hospital: str, label: int, rng: np.random.Generator) -> bytes:
    """A tiled TIFF with a disc of tissue. A tumour slide is benign except for one lesion."""
    import tifffile  # only here, so that patches need no slide library

    lesion_centre = rng.uniform(2, 5, 2)  # in tiles
    tiles = []
    for y, x in np.ndindex(SLIDE_TILES, SLIDE_TILES):
        if np.hypot(x - 3.5, y - 3.5) < 3:
            is_lesion = np.hypot(*(lesion_centre - (x, y))) < 1.8
            tile = simulate_patch(hospital, label if is_lesion else 0, rng)
        else:
            tile = Image.new("RGB", (PATCH_SIDE, PATCH_SIDE), BACKGROUND_COLOUR)
        tiles.append(encode_jpeg(tile, hospital))
    buffer = io.BytesIO()
    tifffile.imwrite(
        buffer,
        iter(tiles),
        shape=(SLIDE_TILES * PATCH_SIDE, SLIDE_TILES * PATCH_SIDE, 3),
        dtype=np.uint8,
        tile=(PATCH_SIDE, PATCH_SIDE),
        compression="jpeg",
        photometric="ycbcr",
    )
    return buffer.getvalue()


def encode_jpeg(image: Image.Image, hospital: str) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=HOSPITALS[hospital].jpeg_quality)
    return buffer.getvalue()


def write_patches(output: OutputDirectory, hospitals: Sequence[str]) -> Path:
    """Write simulated/<hospital>/<label>/<patch>.jpg, always the same, and return that root."""
    for hospital in hospitals:
        rng = np.random.default_rng([0, int(hospital[1:])])
        for label, class_name in enumerate(CLASSES):
            for index in range(PATCHES_PER_CLASS):
                content = encode_jpeg(simulate_patch(hospital, label, rng), hospital)
                name = f"{SIMULATED_PREFIX}{hospital}/{class_name}/{index:03}.jpg"
                output.write_if_changed(name, content)
    return output.path / SIMULATED_PREFIX


def write_slides(output: OutputDirectory, hospitals: Sequence[str]) -> Path:
    """Write small slides and their table, always the same, and return the table's path."""
    table = "path,hospital,label,mpp,patient\n"
    for hospital in hospitals:
        rng = np.random.default_rng([1, int(hospital[1:])])
        for index in range(len(CLASSES) * SLIDES_PER_CLASS):
            label = index % len(CLASSES)
            name = f"{hospital}/slide_{index:02}.tiff"
            # A slide that is not rewritten keeps its cached features.
            output.write_if_changed(SIMULATED_PREFIX + name, simulate_slide(hospital, label, rng))
            table += f"{name},{hospital},{CLASSES[label]},1.0,{hospital}-{index}\n"
    output.write_if_changed(f"{SIMULATED_PREFIX}slides.csv", table.encode())
    return output.path / SIMULATED_PREFIX / "slides.csv"
