"""The paper's patches, from PathoROB's TCGA parquet files (Kömen et al.; CC-BY-NC-SA 4.0)."""

import hashlib
import io
from collections.abc import Iterator
from pathlib import Path

import pyarrow
import pyarrow.parquet as pq
from PIL import Image

from data import Hospitals, InputError, flatten_samples
from runtime.study_options import TASKS
from storage.files import JsonObject, read_json
from storage.output_directory import OutputDirectory

HUB_ID = "bifold-pathomics/PathoROB-tcga"
CENTRE_ALIASES = {
    "University of North Carolina": "UNC",
    "Memorial Sloan Kettering": "MSKCC",
    "University of California San Francisco": "UCSF",
}
PATCH_MICRONS = 128  # TCGA-UT's 256 px at 0.5 microns per pixel
COLUMNS = ["slide_id", "patch_id", "biological_class", "medical_center", "image"]
PATIENT_ID_LENGTH = 12  # of a TCGA barcode's prefix
TABLE_FILENAME = "patches.csv"
SOURCE_FILENAME = "source.json"  # the parquet files' names and sizes


def find_parquet_files(location: str) -> list[Path]:
    """The files at `location`, or for "download" the hub's. Raises InputError for a bad one."""
    path = Path(download_dataset() if location == "download" else location)
    files = [path] if path.is_file() else sorted(path.rglob("[!.]*.parquet"))
    if not files:
        raise InputError(f"{path} holds no parquet files")
    for file in files:
        try:
            missing_columns = sorted(set(COLUMNS) - set(pq.read_schema(file).names))
        except pyarrow.ArrowInvalid:
            raise InputError(f"{file} is corrupt or truncated. Download it again") from None
        if missing_columns:
            raise InputError(f"{file} is not from PathoROB: it lacks {', '.join(missing_columns)}")
    return files


def download_dataset() -> str:
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(HUB_ID, repo_type="dataset", allow_patterns="data/*.parquet")
    except Exception as error:  # its type depends on the HTTP library that the client uses
        raise InputError(
            f"could not download {HUB_ID} ({error}). "
            "With its files on disk, use --pathorob DIRECTORY"
        ) from None


def choose_hospitals(centres: Hospitals, task: str) -> list[str]:
    """The centres with the most patches of their rarer class. The paper does not name its own."""
    classes, hospital_count = TASKS[task]
    rarer_counts = {}
    for name, samples in centres.items():
        labels = [sample.label for sample in samples]
        rarer_counts[name] = min(labels.count(label) for label in classes)
    candidates = [name for name, count in rarer_counts.items() if count > 0]
    if len(candidates) < 2:
        raise InputError(
            f"fewer than two centres hold both {task} classes, {' and '.join(classes)}"
        )
    candidates.sort(key=lambda name: (-rarer_counts[name], name))
    return sorted(candidates[:hospital_count])


def unpack_task(files: list[Path], task: str, output: OutputDirectory) -> None:
    """Write the task's images as they are encoded, and last their table, unless that is current."""
    file_sizes = [[file.name, file.stat().st_size] for file in files]
    is_unpacked = output.is_tracked(TABLE_FILENAME) and output.is_tracked(SOURCE_FILENAME)
    if is_unpacked and read_json(output.path / SOURCE_FILENAME) == file_sizes:
        return
    output.remove_files([TABLE_FILENAME])
    classes = TASKS[task].classes
    table_rows = {}
    for row in iterate_rows(files):
        if row["biological_class"] not in classes:
            continue
        slide = row["slide_id"]
        content = row["image"]["bytes"]
        key = hashlib.sha256(repr((slide, row["patch_id"])).encode()).hexdigest()[:24]
        name = f"{key}.{str(Image.open(io.BytesIO(content)).format).lower()}"
        output.write_if_changed(name, content)
        centre = row["medical_center"]
        hospital = CENTRE_ALIASES.get(centre.replace(",", ""), centre)
        table_rows[key] = [
            name,
            hospital,
            row["biological_class"],
            slide,
            slide[:PATIENT_ID_LENGTH],
        ]
    if not table_rows:
        raise InputError(f"the parquet files hold no patches of {' or '.join(classes)}")
    output.write_json(SOURCE_FILENAME, file_sizes)
    header = ["path", "hospital", "label", "slide", "patient"]
    output.write_csv(TABLE_FILENAME, [header, *table_rows.values()])


def iterate_rows(files: list[Path]) -> Iterator[JsonObject]:
    for file in files:
        for batch in pq.ParquetFile(file).iter_batches(256, columns=COLUMNS):
            yield from batch.to_pylist()


def find_source_slides(patches: Hospitals, directory: Path) -> Hospitals:
    """The .svs files under `directory` that the patches were cut from, matched by TCGA barcode."""
    patches_by_barcode = {patch.slide.split(".")[0]: patch for patch in flatten_samples(patches)}
    slides: Hospitals = {}
    for file in sorted(directory.rglob("*.svs")):
        patch = patches_by_barcode.get(file.name.split(".")[0])
        if patch:
            slide = patch._replace(path=str(file), file=str(file.absolute()))
            slides.setdefault(patch.hospital, []).append(slide)
    print(
        f"{directory} holds {len(flatten_samples(slides))} of the {len(patches_by_barcode)} slides "
        "that the patches came from"
    )
    return slides
