"""Each hospital's patches, slides or feature files, from directories or a table.

    hospitals = read_dataset("DATA")                  # {hospital: [Sample, ...]}
    classes = find_classes(hospitals)
    y = encode_labels(hospitals["A"], classes)        # (n,)
    image = open_image(hospitals["A"][0].file)

In order: samples and names, directories, tables, classes, images.
"""

import csv
import io
import math
import os
import re
import unicodedata
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
import torch
from PIL import ExifTags, Image
from PIL.JpegImagePlugin import JpegImageFile
from PIL.TiffImagePlugin import TiffImageFile
from torch import Tensor

if TYPE_CHECKING:
    import tifffile

# ---- Samples and names ---------------------------------------------------------------------------

# For each kind of file. OpenSlide cannot read the last four of `slides`, so they fail by name.
SUFFIXES = {
    "patches": ".png .jpg .jpeg .tif .tiff .bmp .webp .jp2".split(),
    "slides": (
        ".svs .tif .tiff .btf .ndpi .mrxs .scn .vms .vmu .bif .svslide .czi .dcm "
        ".qptiff .vsi .isyntax .kfb"
    ).split(),
    "features": ".h5 .hdf5 .pt .pth .npy .safetensors".split(),
}


class InputError(ValueError):
    """Input that the user can fix. Commands print its message, without a traceback."""


class Sample(NamedTuple):
    """A patch, a slide, a slide's feature file, or one row of such a file."""

    path: str  # as the user wrote it
    file: str  # absolute
    hospital: str
    label: str = ""  # empty if unlabelled
    slide: str = ""
    patient: str = ""
    mpp: float | None = None  # microns per pixel
    annotations: str = ""  # the absolute path of a GeoJSON file
    encoder: str = ""  # of a feature file; it overrides the name in the file
    digest: str = ""  # a hash of the content, once it has been validated
    slide_digest: str = ""  # for a patch from sample_patches.py, the digest of its slide
    microns: float | None = None  # for such a patch, its side
    is_unscored: bool = False  # embed.py adapted it with a run that had its label
    row_index: int | None = None  # among the rows that were sampled from a feature file

    @property
    def group(self) -> str:
        """The unit that a split or a bootstrap must keep together."""
        return normalise_name(self.patient) or self.slide or self.file


Hospitals = dict[str, list[Sample]]


def normalise_name(name: str) -> str:
    """The form in which names are compared: `Tumour` equals `tumour `, and `0` equals `0.0`."""
    name = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
    return re.sub(r"^([+-]?\d+)[.,]0+$", r"\1", name)


def get_display_names(names: Iterable[str]) -> dict[str, str]:
    """Map each normalised name to its most frequent spelling."""
    least_frequent_first = reversed(Counter(names).most_common())
    return {normalise_name(name): name for name, _ in least_frequent_first}


def factorize_names(names: Iterable[Hashable]) -> Tensor:
    """An integer (n,) for each name, in order of first appearance."""
    indices: dict[Hashable, int] = {}
    codes = [indices.setdefault(name, len(indices)) for name in names]
    return torch.tensor(codes, dtype=torch.long)


def has_suffix(sample: Sample, kind: str) -> bool:
    return sample.file.lower().endswith(tuple(SUFFIXES[kind]))


def flatten_samples(hospitals: Hospitals, names: Sequence[str] | None = None) -> list[Sample]:
    """The samples of the hospitals in `names`, or of all hospitals."""
    names = list(hospitals) if names is None else names
    return [sample for name in names for sample in hospitals[name]]


def read_dataset(
    location: str | Path, kinds: Sequence[str] = ("patches",), skipped: list[Sample] | None = None
) -> Hospitals:
    """Every hospital of a table, or of a directory laid out as <hospital>/<label>/<file>.

    In a directory, only files of `kinds` (keys of SUFFIXES) count, and the others are appended to
    `skipped`. Raises InputError if `location` does not exist, holds no samples, or is a malformed
    table.
    """
    location = Path(location)
    if not location.exists():
        raise InputError(f"{location} does not exist")
    samples = []
    if location.is_dir():
        for directory in _list_entries(location):
            if directory.is_dir() and not _skip_if_output(directory):
                samples += read_directory(directory, directory.name, kinds, skipped)
    else:
        samples = read_table(location)
    if not samples:
        raise InputError(
            f"{location} holds no {' or '.join(kinds)}: expected <hospital>/<label>/<file>, "
            "or a table with rows"
        )
    display_names = get_display_names(sample.hospital for sample in samples)
    hospitals: Hospitals = {}
    for sample in samples:
        name = display_names[normalise_name(sample.hospital)]
        hospitals.setdefault(name, []).append(sample._replace(hospital=name))
    return hospitals


def select_hospitals(hospitals: Hospitals, names: Sequence[str]) -> Hospitals:
    """The hospitals in `names`. Raises InputError for an unknown or repeated name or file."""
    display_names = get_display_names(hospitals)
    selected: Hospitals = {}
    for name in names:
        display_name = display_names.get(normalise_name(name))
        if display_name is None:
            raise InputError(f"unknown hospital {name!r}. Known: {', '.join(hospitals)}")
        if display_name in selected:
            raise InputError(
                f"{name} is named twice: a hospital is one source or one target, never both"
            )
        selected[display_name] = hospitals[display_name]

    hospital_of_file: dict[str, str] = {}
    for sample in flatten_samples(selected):
        file = os.path.realpath(sample.file)
        if file in hospital_of_file:
            raise InputError(
                f"{sample.path} is listed twice, under {hospital_of_file[file]} "
                f"and under {sample.hospital}"
            )
        hospital_of_file[file] = sample.hospital
    return selected


# ---- Directories ---------------------------------------------------------------------------------

MANIFEST_PREFIX = ".pfm-lmmd-"  # followed by the kind of output, in each directory that we write
SAMPLING_FILENAME = "sampling.json"  # the last file that sample_patches.py writes
HIDDEN_PREFIXES = (".", "__MACOSX", "@eaDir")
SPLIT_PATTERN = (
    r"(train(ing)?|val|valid(ation)?|test(ing)?|dev|eval|holdout|fold|split)"
    r"(set|data|\d+|[ _-]\w+)?"
)
SLIDE_NAME_PATTERN = r"(slide|case|patient|wsi)[ _-]?\d"


def read_directory(
    directory: Path,
    hospital: str,
    kinds: Sequence[str] = ("patches",),
    skipped: list[Sample] | None = None,
) -> list[Sample]:
    """One hospital's files of `kinds`, or none if `directory` is not a directory.

    The first level of subdirectories gives the label, and the second the slide. Files directly in
    `directory` are unlabelled. Files of other types are appended to `skipped`.
    """
    suffixes = tuple(suffix for kind in kinds for suffix in SUFFIXES[kind])

    def walk_directory(current: Path) -> Iterator[Sample]:
        levels = current.relative_to(directory).parts
        label = levels[0].strip() if levels else ""
        slide = levels[1] if len(levels) > 1 else ""
        subdirectories = []
        for path in _list_entries(current):
            sample = Sample(str(path), os.path.abspath(path), hospital, label, slide)
            if path.is_dir():
                subdirectories.append(path)
            elif path.name.lower().endswith(suffixes):
                yield sample
            elif skipped is not None and path.name != SAMPLING_FILENAME:
                skipped.append(sample)
        for subdirectory in subdirectories:
            is_part_of_slide = Path(f"{subdirectory}.mrxs").exists()
            if not is_part_of_slide and not _skip_if_output(subdirectory):
                yield from walk_directory(subdirectory)

    return list(walk_directory(directory)) if directory.is_dir() else []


def _list_entries(directory: Path) -> list[Path]:
    """The sorted entries that are not hidden. Raises InputError for a broken link to data."""
    names = sorted(name for name in os.listdir(directory) if not name.startswith(HIDDEN_PREFIXES))
    paths = [directory / name for name in names]
    for path in paths:
        may_be_data = path.suffix.lower() not in (".md", ".txt", ".csv", ".json")
        if may_be_data and not path.exists():
            raise InputError(f"{path} is a link to {os.readlink(path)}, which does not exist")
    return paths


def _skip_if_output(directory: Path) -> bool:
    """Whether it holds this product's results, whose images and tensors are not samples."""
    kinds = ("run", "eval", "study", "export", "features")
    is_output = any((directory / f"{MANIFEST_PREFIX}{kind}").exists() for kind in kinds)
    metrics_path = directory / "metrics.json"
    if not is_output and metrics_path.is_file():  # results may lack a manifest
        is_output = b'"predicted_shares"' in metrics_path.read_bytes()
    if is_output:
        print(f"skipped {directory}: it holds this product's results")
    return is_output


def validate_layout(directory: Path, samples: Sequence[Sample]) -> None:
    """Raise InputError if the first level of a hospital's directory is clearly not its classes."""
    if (directory / f"{MANIFEST_PREFIX}patches").exists():
        if not (directory / SAMPLING_FILENAME).exists():
            raise InputError(f"sample_patches.py did not finish {directory}. Run its command again")
        return
    outer_names = sorted({sample.label for sample in samples} - {""})
    inner_names = sorted({sample.slide for sample in samples} - {""})
    splits = [name for name in outer_names if re.fullmatch(SPLIT_PATTERN, normalise_name(name))]
    if splits and (inner_names or splits == outer_names):
        raise InputError(
            f"{directory} is divided into {', '.join(splits)}, which are splits and not classes. "
            f"Give one of them, such as {directory / splits[0]}, as the hospital's path, "
            "or list the files in a table"
        )
    has_two_levels = len(inner_names) > 1 and all(s.label and s.slide for s in samples)
    if has_two_levels and _are_outer_names_slides(outer_names, inner_names, samples):
        raise InputError(
            f"{directory} looks like <slide>/<class>/, with the classes "
            f"{', '.join(inner_names[:5])} inside slides such as {outer_names[0]}. "
            "Arrange it as <class>/<slide>/, or list the files in a table with their labels"
        )


def _are_outer_names_slides(
    outer_names: list[str], inner_names: list[str], samples: Sequence[Sample]
) -> bool:
    """Slides are named as such, or outnumber the classes, or alone have digits in their names."""
    if all(re.match(SLIDE_NAME_PATTERN, normalise_name(name)) for name in outer_names):
        return True
    is_outer_numbered = all(re.search(r"\d", name) for name in outer_names)
    inner_has_digit = [bool(re.search(r"\d", name)) for name in inner_names]
    if len(outer_names) > len(inner_names) and (is_outer_numbered or not all(inner_has_digit)):
        return True
    inner_names_recur = len({(s.label, s.slide) for s in samples}) > len(inner_names)
    is_only_outer_numbered = is_outer_numbered and not any(inner_has_digit)
    return is_only_outer_numbered and (inner_names_recur or len(outer_names) == len(inner_names))


# ---- Tables --------------------------------------------------------------------------------------

TABLE_COLUMNS = ("path", "hospital", "label", "slide", "patient", "mpp", "annotations", "encoder")
MISSING_VALUES = ("", "na", "n/a", "#n/a", "nan", "null", "<na>")  # from R, Excel, SQL and pandas
DELIMITERS = ",;\t|"
MAX_TITLE_LINES = 100  # above the header
MAX_HEADER_LENGTH = 65536  # below the csv module's limit on a field
MIN_MPP, MAX_MPP = 0.05, 5  # outside this range, it is a magnification, or in another unit

# Other names of two columns, in order of preference. Only a name's letters and digits are compared.
ID_SUFFIX = "(ids?|uu?id|identifier|number|num|no|nr|code|barcode)"
COLUMN_PATTERNS = {
    "patient": (
        "patientid",
        f"patient{ID_SUFFIX}",
        f"patients|(.*patient|pat|pt){ID_SUFFIX}",
        "patientname",
        f"(subject|participant|donor){ID_SUFFIX}?",
        "caseid",
        f"case(submitter)?({ID_SUFFIX}|name)?",
    ),
    "slide": (
        "slideid",
        f"slide{ID_SUFFIX}",
        f"slides|wsi|(.*slide|wsi)(submitter)?{ID_SUFFIX}",
        "(slide|wsi)name",
    ),
}


class _Header(NamedTuple):
    line_index: int
    delimiter: str
    names: list[str]  # as written
    indices: dict[str, int]  # of each of TABLE_COLUMNS that is present


def read_table(table: Path) -> list[Sample]:
    """The rows of a table with the columns path and hospital, and any others of TABLE_COLUMNS.

    Paths are relative to the table. Raises InputError, naming the line, for a malformed table.
    """
    rows = iterate_rows(table, [("path",), ("hospital",)])
    return [_parse_sample(row, table.parent, location) for location, row in rows]


def iterate_rows(
    table: Path, required_columns: Sequence[Sequence[str]]
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each row's location, and its value or "" for each of TABLE_COLUMNS.

    The header is the first line that has a column of each entry of `required_columns`. The columns
    that are used are printed. Raises InputError, naming the line, for a malformed table.
    """
    try:
        lines = list(io.StringIO(table.read_text(encoding="utf-8-sig")))
    except UnicodeDecodeError:
        raise InputError(f"{table} is not UTF-8 text. Save it as 'CSV UTF-8'") from None
    header = _find_header(table, lines, required_columns)
    print(f"{table}: {_describe_columns(header)}")
    header_names = [normalise_name(name) for name in header.names]
    body = lines[header.line_index + 1 :]
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=True)
    try:
        for raw_cells in reader:
            location = f"{table}, line {header.line_index + 1 + reader.line_num}"
            cells = [cell.strip() for cell in raw_cells]
            is_repeated_header = [normalise_name(cell) for cell in cells] == header_names
            if not any(cells) or is_repeated_header:
                continue
            if any(cells[len(header.names) :]):
                raise InputError(
                    f"{location}: more cells than the header has. "
                    f"Quote values that contain {header.delimiter!r}"
                )
            yield location, _parse_cells(cells, header, location)
    except csv.Error as error:
        raise InputError(f"{table}: {error}. Is a quote left open?") from None


def _find_header(
    table: Path, lines: list[str], required_columns: Sequence[Sequence[str]]
) -> _Header:
    for line_index, line in enumerate(lines[:MAX_TITLE_LINES]):
        line = line[:MAX_HEADER_LENGTH].replace("\0", "")
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            names = [cell.strip() for cell in cells]
            matches = {column: _match_column(column, names) for column in TABLE_COLUMNS}
            if not all(any(matches[column] for column in entry) for entry in required_columns):
                continue
            for column, indices in matches.items():
                if len(indices) > 1:
                    raise InputError(
                        f"{table}, line {line_index + 1}: two columns are named {column}, or mean "
                        f"it: {names[indices[0]]} and {names[indices[1]]}. Rename one"
                    )
            present = {column: indices[0] for column, indices in matches.items() if indices}
            return _Header(line_index, delimiter, names, present)
    first_line = next((line.strip() for line in lines if line.strip()), "")
    expected = " and ".join(" or ".join(entry) for entry in required_columns)
    raise InputError(
        f"{table} has no header with the columns {expected}. It starts: {first_line[:80]!r}"
    )


def _match_column(column: str, names: Sequence[str]) -> list[int]:
    """The indices of the `names` that are `column`, or else that match its best pattern."""
    simplified_names = [re.sub(r"[\W_]", "", normalise_name(name)) for name in names]
    for pattern in (column, *COLUMN_PATTERNS.get(column, ())):
        indices = [i for i, name in enumerate(simplified_names) if re.fullmatch(pattern, name)]
        if indices:
            return indices
    return []


def _describe_columns(header: _Header) -> str:
    used = []
    for column, index in header.indices.items():
        name = header.names[index]
        used.append(column if normalise_name(name) == column else f"{name} as {column}")
    used_indices = header.indices.values()
    unused = [name for index, name in enumerate(header.names) if name and index not in used_indices]
    description = f"using the columns {', '.join(used)}"
    return f"{description}; ignoring {', '.join(unused)}" if unused else description


def _parse_cells(cells: list[str], header: _Header, location: str) -> dict[str, str]:
    row = dict.fromkeys(TABLE_COLUMNS, "")
    for column, index in header.indices.items():
        value = cells[index] if index < len(cells) else ""
        if "\n" in value:
            raise InputError(f"{location}: a value runs over several lines. Is a quote left open?")
        if column == "hospital" or value.lower() not in MISSING_VALUES:  # NA may be a hospital
            row[column] = value
    return row


def _parse_sample(row: dict[str, str], directory: Path, location: str) -> Sample:
    for column in ("path", "hospital"):
        if not row[column]:
            raise InputError(f"{location}: the {column} is empty")
    return Sample(
        path=row["path"],
        file=resolve_path(row["path"], directory),
        hospital=row["hospital"],
        label=row["label"],
        slide=row["slide"],
        patient=row["patient"],
        mpp=_parse_mpp(row["mpp"], location),
        annotations=resolve_path(row["annotations"], directory),
        encoder=row["encoder"],
    )


def resolve_path(path: str, directory: Path) -> str:
    """A table's `path` as an absolute one. It may be relative to `directory`, or empty."""
    if not path:
        return ""
    return os.path.abspath(os.path.join(directory, os.path.expanduser(path.replace("\\", "/"))))


def _parse_mpp(cell: str, location: str) -> float | None:
    if not cell:
        return None
    try:
        mpp = float(cell.replace(",", "."))
    except ValueError:
        mpp = math.nan
    if not MIN_MPP <= mpp <= MAX_MPP:
        raise InputError(
            f"{location}: mpp must be from {MIN_MPP} to {MAX_MPP} microns per pixel, not {cell!r}. "
            "A magnification of 20x is about 0.5"
        )
    return mpp


# ---- Classes -------------------------------------------------------------------------------------

# A class is too rare if it is below both. Batches give every class an equal part, so a misspelt
# label would otherwise dominate training.
MIN_CLASS_SIZE = 5
MAX_CLASS_SIZE_RATIO = 10  # of the largest class to it


def find_classes(sources: Hospitals) -> list[str]:
    """The sorted class names of `sources`.

    Raises InputError if a source has fewer than two classes or shares none with the other sources,
    or if a class is too rare.
    """
    for name, samples in sources.items():
        labels = list(count_classes(samples))
        if len(labels) < 2:
            content = f"only the class {labels[0]!r}" if labels else "no labels"
            raise InputError(f"source {name} has {content}; a source needs at least two classes")
    all_samples = flatten_samples(sources)
    classes = list(count_classes(all_samples))
    labels_by_source = {
        name: {normalise_name(sample.label) for sample in samples} - {""}
        for name, samples in sources.items()
    }
    for name, own_labels in labels_by_source.items():
        others = [labels for other, labels in labels_by_source.items() if other != name]
        if others and all(own_labels.isdisjoint(labels) for labels in others):
            raise InputError(
                f"source {name} shares no class with the other sources. "
                f"All labels: {', '.join(classes)}"
            )
    reject_rare_classes(all_samples, " and ".join(sources))
    return classes


def count_classes(samples: Sequence[Sample]) -> dict[str, int]:
    """The number of samples of each class, sorted by name. Unlabelled samples are not counted."""
    display_names = get_display_names(sample.label for sample in samples if sample.label)
    counts = Counter(normalise_name(sample.label) for sample in samples)
    return {display_names[key]: counts[key] for key in sorted(display_names)}


def find_rare_classes(counts: dict[str, int]) -> list[str]:
    """The classes with too few samples to train on."""
    largest_count = max(counts.values(), default=0)
    min_count = min(MIN_CLASS_SIZE, largest_count / MAX_CLASS_SIZE_RATIO)
    return [name for name, count in counts.items() if count < min_count]


def reject_rare_classes(samples: Sequence[Sample], hospital: str) -> None:
    counts = count_classes(samples)
    rare_classes = find_rare_classes(counts)
    if rare_classes:
        summary = ", ".join(f"{count} {label}" for label, count in counts.items())
        raise InputError(
            f"the class {rare_classes[0]!r} is too small to use at {hospital}, "
            f"which has {summary}. Correct its spelling, or remove it"
        )


def encode_labels(samples: Sequence[Sample], classes: Sequence[str]) -> Tensor:
    """Class indices (n,), with -1 for unlabelled. Raises InputError for an unknown class."""
    indices = {normalise_name(name): index for index, name in enumerate(classes)}
    indices[""] = -1
    codes = []
    for sample in samples:
        label = normalise_name(sample.label)
        if label not in indices:
            raise InputError(
                f"{sample.hospital} has the class {sample.label!r}, which no source has "
                f"(classes: {', '.join(classes)}). Rename it, or pass --unlabelled to ignore "
                "the target's labels or directory names"
            )
        codes.append(indices[label])
    return torch.tensor(codes, dtype=torch.long)


# ---- Images --------------------------------------------------------------------------------------

MAX_PATCH_SIDE = 4096  # px; anything larger is a slide or a region
MAX_DECODE_THREADS = 16
Task = TypeVar("Task")
Result = TypeVar("Result")


def open_image(file: str) -> Image.Image:
    """Decode a patch as 8-bit RGB. Raises InputError if it is unreadable or not a patch.

    Transparent pixels become white, like a slide's background. Colour profiles are not applied.
    """
    try:
        with Image.open(file) as image:
            _validate_image(image)
            return _convert_to_rgb(_decode_image(image, file))
    except (OSError, ValueError, RuntimeError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {file}: {error}") from None


def _validate_image(image: Image.Image) -> None:
    if max(image.size) > MAX_PATCH_SIDE:
        raise InputError(
            f"{image.width} x {image.height} px is over the limit for a patch, "
            f"{MAX_PATCH_SIDE} a side"
        )
    if image.format == "TIFF" and getattr(image, "n_frames", 1) > 1:
        raise InputError("it has several pages; save the patch as one RGB image")
    if image.mode in ("I", "F"):
        raise InputError("signed or 32-bit pixels have no fixed range; save it with 8 or 16 bits")


def _decode_image(image: Image.Image, file: str) -> Image.Image:
    """`image`, or its pixels from another library where Pillow's would be wrong.

    Those libraries are imported here, so that this file works without them on other formats.
    """
    if image.format in ("JPEG", "MPO"):
        _reject_corrupt_jpeg(Path(file).read_bytes())
    elif isinstance(image, TiffImageFile):
        return _decode_tiff(image, file)
    elif image.format == "JPEG2000" or (
        image.format == "PNG" and ";16" in str(getattr(image, "tile", ""))
    ):
        import imagecodecs

        decode = imagecodecs.png_decode if image.format == "PNG" else imagecodecs.jpeg2k_decode
        pixels = decode(Path(file).read_bytes())
        if pixels.dtype != np.uint8:
            return Image.fromarray(_convert_to_8_bits(pixels))
    return image


def _reject_corrupt_jpeg(encoded: bytes) -> None:
    """Pillow ignores libjpeg's warnings, and returns what it could decode."""
    import simplejpeg

    try:
        simplejpeg.decode_jpeg(encoded, "gray", min_width=1, min_height=1, strict=True)
    except ValueError as error:
        if re.search("Corrupt|Premature", str(error)):  # Pillow reports any other real fault
            raise


def _decode_tiff(image: TiffImageFile, file: str) -> Image.Image:
    is_deep = max(image.tag_v2.get(ExifTags.Base.BitsPerSample, (1,))) > 8
    is_colour_jpeg = image.info.get("compression") == "jpeg" and image.mode == "RGB"
    if not is_deep and not is_colour_jpeg:
        return image
    import tifffile

    with tifffile.TiffFile(file) as tiff:
        page = tiff.pages.first
        if is_ycbcr_tagged_rgb(page):
            page.photometric = tifffile.PHOTOMETRIC.YCBCR
        if is_colour_jpeg:
            tables = (page.jpegtables or b"")[2:-2]  # all segments share them; without markers
            for index in np.flatnonzero(page.databytecounts):
                encoded = _read_segment(page, int(index))
                _reject_corrupt_jpeg(encoded[:2] + tables + encoded[2:])
        pixels = page.asarray()
    if page.axes == "SYX":  # a plane for each channel
        pixels = pixels.transpose(1, 2, 0)
    if is_deep:
        pixels = _convert_to_8_bits(pixels)
    if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE:
        pixels = 255 - pixels
    if image.mode == "CMYK":
        return Image.frombytes("CMYK", image.size, pixels.tobytes())
    return Image.fromarray(pixels[..., :3] if image.mode == "RGB" else pixels)


def is_ycbcr_tagged_rgb(page: "tifffile.TiffPage") -> bool:
    """Whether a page of an open TIFF is tagged RGB, though its JPEG streams hold YCbCr."""
    import tifffile

    is_jpeg = page.compression == tifffile.COMPRESSION.JPEG
    if not is_jpeg or page.photometric != tifffile.PHOTOMETRIC.RGB or page.shaped[-1] != 3:
        return False
    encoded = _read_segment(page, int(np.argmax(page.databytecounts)))  # one that was scanned
    try:
        header = JpegImageFile(io.BytesIO(encoded))
    except (OSError, SyntaxError):  # decoding reports it
        return False
    is_subsampled = len({layer[1:3] for layer in header.layer}) > 1  # only chroma ever is
    return is_subsampled or "jfif" in header.info or header.info.get("adobe_transform") == 1


def _read_segment(page: "tifffile.TiffPage", index: int) -> bytes:
    """A tile or strip of an open TIFF, not decoded."""
    page.parent.filehandle.seek(page.dataoffsets[index])
    return page.parent.filehandle.read(page.databytecounts[index])


def _convert_to_8_bits(pixels: np.ndarray) -> np.ndarray:
    validate_bit_depth(pixels)
    return (pixels >> 8).astype(np.uint8)


def validate_bit_depth(pixels: np.ndarray) -> None:
    """Raise InputError unless white is 65535 in `pixels`, which is (h, w) or (h, w, channels)."""
    if pixels.dtype != np.uint16:
        raise InputError(f"its pixels are {pixels.dtype}; save it with 8 or 16 unsigned bits")
    has_alpha = pixels.ndim == 3 and pixels.shape[2] in (2, 4)
    colours = pixels[..., :-1] if has_alpha else pixels
    bit_count = int(colours.max()).bit_length()
    is_widened = not (colours % 257).any()  # from 8 bits, so it may be a dark patch
    if bit_count < 16 and not is_widened:
        raise InputError(
            f"it uses {bit_count} of its 16 bits, so its bit depth and its white are unknown; "
            "save it with 8 bits"
        )


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image.convert("RGB")


def prefetch_in_threads(
    function: Callable[[Task], Result], tasks: Iterable[Task], workers: int | None = None
) -> Iterator[Result]:
    """`map` in threads, at most 2 * `workers` tasks ahead of the consumer."""
    workers = workers or min(MAX_DECODE_THREADS, torch.get_num_threads())
    pool = ThreadPoolExecutor(workers)
    try:
        pending: deque[Future[Result]] = deque()
        for task in tasks:
            pending.append(pool.submit(function, task))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        # The garbage collector may close this generator in a worker, which cannot join itself.
        pool.shutdown(wait=False, cancel_futures=True)
