"""Writes feature files as other tools do, and applies a stored projection head to them."""

import h5py
import numpy as np
import torch
import torch.nn.functional as F
from helpers import write_table
from safetensors.torch import load_file

COHORT_COLUMNS = ("path", "hospital", "label", "patient")
FEATURE_WIDTH = 12
HOSPITAL_SHIFTS = {"A": 0, "B": 0.2, "T": 1.2}
SLIDES_PER_HOSPITAL = 16


def write_h5(path, file_attributes=(), encoder=None, **arrays):
    """`encoder` becomes an attribute of the array `features`, as in TRIDENT's files."""
    with h5py.File(path, "w") as file:
        file.attrs.update(file_attributes)
        for key, array in arrays.items():
            file[key] = array
        if encoder:
            file["features"].attrs["encoder"] = encoder


def read_h5_features(path):
    with h5py.File(path) as file:
        return torch.tensor(file["features"][()])


def write_cohort(directory, seed=0):
    """Write simulated bags of unequal size for hospitals A, B and T, and return their table.

    Part of each hospital's shift is along the direction that separates the two classes.
    """
    rng = np.random.default_rng(seed)
    rows = []
    for hospital, shift in HOSPITAL_SHIFTS.items():
        for index in range(SLIDES_PER_HOSPITAL):
            label = index % 2
            patch_count = 400 if index == 0 else 10 + index
            bag = rng.normal(size=(patch_count, FEATURE_WIDTH))
            bag += 0.2 * rng.normal(size=FEATURE_WIDTH)
            bag[:, :3] += 2 * label + shift
            bag[:, 3:6] += 2 * shift
            slide = f"{hospital}{index}"
            write_h5(directory / f"{slide}.h5", encoder="uni_v1", features=bag.astype(np.float32))
            rows.append([f"{slide}.h5", hospital, "yes" if label else "no", slide])
    return write_table(directory / "bags.csv", rows, COHORT_COLUMNS)


def apply_stored_head(run_directory, bag):
    """The projection head of a run on `bag` (N, d), computed without the product's classes."""
    weights = load_file(run_directory / "adapter.safetensors")
    z = (bag - weights["f.mean"]) / weights["f.scale"]
    hidden = F.gelu(z @ weights["f.fc1.weight"].T + weights["f.fc1.bias"])
    return z + hidden @ weights["f.fc2.weight"].T + weights["f.fc2.bias"]
