"""The protocols, methods and tasks of reproduce.py. It imports no torch, for `--help`."""

from typing import NamedTuple

STAIN_METHODS = ("reinhard", "macenko")
ROBUST_METHODS = ("robust-source-only", "robust")  # not in the paper
PATCH_METHODS = (*STAIN_METHODS, "source-only", "head", "lmmd", *ROBUST_METHODS)
METHODS = ("frozen", *PATCH_METHODS)
ADAPTATION_METHODS = ("lmmd", "robust")


class Protocol(NamedTuple):
    title: str  # of its table
    methods: tuple[str, ...]  # every record also holds the frozen probe's scores
    splits_by_group: bool = False  # it needs patient or slide ids
    is_default: bool = True


PROTOCOLS = {
    "in-domain": Protocol(
        "In-domain, patches (Table 1a, first row)", ("frozen",), splits_by_group=True
    ),
    "da": Protocol("Adaptation (Tables 1a and 3)", PATCH_METHODS),
    "held-out": Protocol(
        "Adaptation, held-out target (Table 1a, Gen.)", ADAPTATION_METHODS, splits_by_group=True
    ),
    "unbalanced": Protocol("Adaptation, 70/30 target (Table 1a, Unbal.)", ADAPTATION_METHODS),
    "multi-source": Protocol(
        "Adaptation from all other hospitals", ("source-only", *ADAPTATION_METHODS)
    ),
    "dg-in-domain": Protocol(
        "In-domain, several hospitals (Table 1b, first row)", ("frozen",), splits_by_group=True
    ),
    "dg": Protocol("Generalisation (Tables 1b and 3)", PATCH_METHODS),
    "slide-in-domain": Protocol("In-domain, slides (Table 1c, first row)", ("frozen",)),
    "slide": Protocol("Slides (Table 1c)", ("frozen", *STAIN_METHODS, *ADAPTATION_METHODS)),
    "shift": Protocol(  # not in the paper
        "Adaptation, 70/30, 90/10 and 98/2 targets, tested on the balanced set",
        ADAPTATION_METHODS,
        is_default=False,
    ),
}


class Task(NamedTuple):
    classes: tuple[str, str]  # as PathoROB names them
    hospital_count: int


TASKS = {  # paper
    "lung": Task(("Lung_adenocarcinoma", "Lung_squamous_cell_carcinoma"), 6),
    "kidney": Task(
        ("Kidney_renal_clear_cell_carcinoma", "Kidney_renal_papillary_cell_carcinoma"), 3
    ),
}
PATCHES_PER_HOSPITAL = 300  # paper
DG_SOURCE_COUNT = 4  # paper
ROBUSTNESS_NEIGHBOURS = 61  # the Robustness Index's k: PathoROB's, for TCGA
