"""Writes tables and directory layouts, and introduces faults in copies of the `patches` fixture."""

import shutil

from helpers import read_table, write_table


def create_empty_files(directory, relative_paths):
    for relative_path in relative_paths:
        path = directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def create_layout(directory, layout):
    """Put an empty patch in each of the space-separated subdirectories of `layout`."""
    create_empty_files(directory, [f"{name}/1.png" for name in layout.split()])
    return directory


def write_table_with_ids(path, patches, slide="7", patient=None):
    """List `patches` with one slide id. The patient id defaults to each row's hospital."""
    rows = []
    for row in read_table(patches / "patches.csv"):
        patient_id = row["hospital"] if patient is None else patient
        rows.append([patches / row["path"], row["hospital"], row["label"], slide, patient_id])
    return write_table(path, rows, ("path", "hospital", "label", "slide", "patient"))


def truncate_file(path, byte_count=900):
    path.write_bytes(path.read_bytes()[:byte_count])


# ---- Faults in a data directory whose source is A and whose target is B --------------------------


def truncate_target_patch(data_directory):
    truncate_file(data_directory / "B/stroma/3.png")


def remove_all_but_one_source_class(data_directory):
    shutil.rmtree(data_directory / "A/normal")
    shutil.rmtree(data_directory / "A/stroma")


def misspell_target_class(data_directory):
    (data_directory / "B/tumour").rename(data_directory / "B/tumor")


def add_broken_link(data_directory):
    (data_directory / "A/more").symlink_to(data_directory / "missing")


def add_source_class_with_one_patch(data_directory):
    (data_directory / "A/tumor").mkdir()
    shutil.copy(data_directory / "C/tumour/0.png", data_directory / "A/tumor")
