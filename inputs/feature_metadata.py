"""What feature files state about how they were made, and whether the files of a cohort agree."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields

from data import InputError
from storage.run_config import FeatureInfo

ADAPTER_ATTRIBUTE = "pfm_lmmd_adapter"  # of a file that embed.py wrote
UNSCORED_ATTRIBUTE = "pfm_lmmd_unscored"  # 1 for a case or patient of that run's --target-labels
MPP_AT_1X = 10  # so 20x is 0.5 microns per pixel
SCALE_TOLERANCE = 0.05  # relative; tools round differently
ENCODER_ALIASES = {"uni2h": "uni2", "provgigapath": "gigapath", "hoptimus": "hoptimus0"}

# For each field of FeatureInfo: its name in a message, and the remedy for a difference.
SAME_SIZE_HINT = "Extract them all with the same tile size and magnification"
SAME_ENCODER_HINT = "If these are one encoder, give it one name in a column `encoder` of the table"
DESCRIPTIONS = {
    "d": ("width", "Extract them all with one encoder"),
    "encoder": ("encoder", SAME_ENCODER_HINT),
    "slide_encoder": ("slide encoder", SAME_ENCODER_HINT),
    "microns": ("tile size, in µm", SAME_SIZE_HINT),
    "mpp": ("magnification, in µm per pixel", SAME_SIZE_HINT),
    "pixels": ("tile size, in pixels", SAME_SIZE_HINT),
    "adapter": (
        "whether embed.py has adapted them",
        "Do not mix frozen and adapted files, or two runs' files. A run needs frozen ones",
    ),
}


@dataclass(frozen=True)
class FileInfo(FeatureInfo):
    """What one file states. The files of a cohort need not agree on the added field."""

    is_unscored: bool = False


def parse_attributes(d: int, attributes: Mapping[str, object]) -> FileInfo:
    """From the attributes of a file, joined with those of its coordinates and its features.

    Raises ValueError if a size is not a number.
    """

    def get_text(key: str) -> str:
        value = attributes.get(key, "")
        return value.decode() if isinstance(value, bytes) else str(value)

    def get_number(key: str) -> float:
        return float(get_text(key).rstrip("xX") or 0)

    microns = get_number("tile_size_um") or get_number("tile_size")  # STAMP
    pixels = get_number("tile_size_px")
    mpp = microns / pixels if pixels else 0
    if get_number("target_magnification"):  # TRIDENT
        mpp = MPP_AT_1X / get_number("target_magnification")
        microns = mpp * get_number("patch_size")
    if get_number("side"):  # this product's cache
        microns = get_number("side") * get_number("mpp")

    # STAMP names a patch encoder in `extractor`, so there `encoder` is a slide encoder.
    return FileInfo(
        d=d,
        encoder=get_text("extractor") or get_text("encoder"),
        slide_encoder=get_text("encoder") if get_text("extractor") else "",
        microns=microns or None,
        mpp=mpp or None,
        # CLAM's patch_size is in pixels of patch_level, so it differs between scanners.
        pixels=None if "patch_level" in attributes else get_number("patch_size") or None,
        adapter=get_text(ADAPTER_ATTRIBUTE),
        is_unscored=bool(get_number(UNSCORED_ATTRIBUTE)),
    )


def normalise_encoder_name(name: str) -> str:
    """Equal for the spellings of one encoder: `uni_v2`, `uni2-0a1b2c3d`, `MahmoodLab/UNI2-h`."""
    name = name.lower().strip().rpartition("/")[2]
    name = re.sub(r"-[0-9a-f]{8}$", "", name)  # STAMP's hash of its own code
    name = re.sub(r"[\W_]v1$", "", name)
    name = re.sub(r"v(?=\d)|[\W_]", "", name)
    return ENCODER_ALIASES.get(name, name)


def merge_feature_info(info_by_path: Mapping[str, FeatureInfo]) -> FeatureInfo:
    """What any of the files states. Raises InputError, naming two files, if they disagree."""
    adapters = {path: info.adapter or "frozen" for path, info in info_by_path.items()}
    require_equivalent("adapter", adapters)  # for this field, stating nothing is a statement
    merged = {}
    for field in fields(FeatureInfo):
        values = {path: getattr(info, field.name) for path, info in info_by_path.items()}
        stated_values = {path: value for path, value in values.items() if value}
        if stated_values:
            require_equivalent(field.name, stated_values)
            merged[field.name] = next(iter(stated_values.values()))
    return FeatureInfo(**merged)


def require_equivalent(field_name: str, values: Mapping[str, str | float]) -> None:
    """`values` is by path."""
    first_path, first_value = next(iter(values.items()))
    for path, value in values.items():
        if not are_equivalent(first_value, value):
            title, remedy = DESCRIPTIONS[field_name]
            examples = f"{format_example(first_path, first_value)}, {format_example(path, value)}"
            raise InputError(f"the features differ in {title}: {examples}. {remedy}")


def are_equivalent(a: str | float, b: str | float) -> bool:
    if isinstance(a, str) or isinstance(b, str):
        return a == b or normalise_encoder_name(str(a)) == normalise_encoder_name(str(b))
    return math.isclose(a, b, rel_tol=0 if isinstance(a, int) else SCALE_TOLERANCE)


def format_example(path: str, value: str | float) -> str:
    return f"{value:.4g} in {path}" if isinstance(value, float) else f"{value} in {path}"
