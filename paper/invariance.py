"""Two measures of how much an embedding still distinguishes hospitals (Figure 3)."""

from collections.abc import Sequence
from itertools import combinations, product

import torch
import torch.nn.functional as F
from torch import Tensor

from data import Sample, factorize_names, normalise_name
from storage.files import JsonObject

BLOCK_ROWS = 1024
SIMILARITY_DECIMALS = 12  # so that equal similarities tie, whatever their rounding


def measure_invariance(
    z: Tensor, samples: Sequence[Sample], pair: Sequence[str], k: int
) -> JsonObject:
    """`index` over all labelled `samples`, and `inertia_ratio` over the hospitals in `pair`."""
    y = factorize_names(normalise_name(sample.label) for sample in samples)
    hospitals = factorize_names(sample.hospital for sample in samples)
    slides = factorize_names((sample.hospital, sample.slide or sample.group) for sample in samples)
    in_pair = torch.tensor([sample.hospital in pair for sample in samples])
    return {
        "index": compute_robustness_index(z, y, hospitals, slides, k),
        "inertia_ratio": compute_inertia_ratio(z.cpu()[in_pair], y[in_pair], hospitals[in_pair]),
    }


def compute_robustness_index(
    z: Tensor, y: Tensor, hospitals: Tensor, slides: Tensor, k: int
) -> float | None:
    """PathoROB's SO / (SO + OS), for embeddings z (n, d) and integer ids (n,). None if undefined.

    Of each patch's k nearest neighbours on other slides, SO counts those of the same class and
    another hospital, and OS those of another class and the same hospital. Neighbours are searched
    within each complete group of 2 classes x 2 hospitals, so that chance is about 0.5.
    """
    z = F.normalize(z.cpu().double(), dim=1)
    class_pairs = combinations(y.unique().tolist(), 2)
    hospital_pairs = combinations(hospitals.unique().tolist(), 2)
    SO = OS = 0
    for class_pair, hospital_pair in product(class_pairs, hospital_pairs):
        cells = torch.stack(
            [(y == c) & (hospitals == h) for c in class_pair for h in hospital_pair]
        )
        if not cells.any(1).all():
            continue
        group = cells.any(0).nonzero()[:, 0]
        for rows in group.split(BLOCK_ROWS):
            neighbours, is_valid = find_neighbours(z, slides, rows, group, k)
            same_class = y[rows, None] == y[neighbours]
            same_hospital = hospitals[rows, None] == hospitals[neighbours]
            SO += int((is_valid & same_class & ~same_hospital).sum())
            OS += int((is_valid & ~same_class & same_hospital).sum())
    return SO / (SO + OS) if SO + OS else None


def find_neighbours(
    z: Tensor, slides: Tensor, rows: Tensor, candidates: Tensor, k: int
) -> tuple[Tensor, Tensor]:
    """The k nearest `candidates` of each of `rows`, (rows, k), and which are on other slides.

    Of tied candidates, the earlier one is nearer.
    """
    is_same_slide = slides[rows, None] == slides[candidates]
    similarity = (z[rows] @ z[candidates].T).masked_fill(is_same_slide, -torch.inf)
    ranked = similarity.round(decimals=SIMILARITY_DECIMALS).sort(
        dim=1, descending=True, stable=True
    )
    return candidates[ranked.indices[:, :k]], ranked.values[:, :k].isfinite()


def compute_inertia_ratio(z: Tensor, y: Tensor, hospitals: Tensor) -> float:
    """Squared distances to the class means, over those to the hospital means. Lower is better."""

    def compute_inertia(clusters: Tensor) -> float:
        members = [z[clusters == cluster] for cluster in clusters.unique()]
        return sum((x - x.mean(0)).double().square().sum().item() for x in members)

    return compute_inertia(y) / compute_inertia(hospitals)
