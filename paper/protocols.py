"""The paper's evaluation protocols: which runs they need, and the samples of each run."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import combinations, permutations
from typing import NamedTuple

import numpy as np
from sklearn.model_selection import StratifiedGroupKFold

from data import InputError, Sample, normalise_name
from runtime.study_options import PROTOCOLS

# Values of Job.ratio
BALANCED = 1.0
UNBALANCED = 3 / 7  # paper: 70/30
ABSENT = 0.0  # that class has no samples
ALONE = 1e9  # no other class has any

MAX_NAME_LENGTH = 70
SPLIT_ATTEMPTS = 20  # the splitter only approximates its strata

HospitalSplit = tuple[tuple[str, ...], tuple[str, ...]]  # sources, and targets


class Job(NamedTuple):
    """One run of a study. The fields are the keys of its record, and are hashed in this order."""

    protocol: str
    method: str
    sources: tuple[str, ...]
    targets: tuple[str, ...]
    seed: int
    rare: int = 0  # the index of a class
    ratio: float = BALANCED  # its size in the target, over that of each other class

    @property
    def name(self) -> str:
        """The stem of its files."""
        title = f"{self.protocol}_{self.method}_{self.pair.replace(':', '_to_')}"
        safe_title = re.sub(r"[^\w+-]", "_", title)[:MAX_NAME_LENGTH]
        return f"{safe_title}_{hashlib.sha256(json.dumps(self).encode()).hexdigest()[:10]}"

    @property
    def pair(self) -> str:
        """As --pairs names it."""
        return f"{'+'.join(self.sources)}:{'+'.join(self.targets)}"


def list_jobs(
    protocol: str,
    methods: Collection[str],
    hospitals: Sequence[str],
    class_count: int,
    seeds: Sequence[int],
    dg_source_count: int,
) -> list[Job]:
    """Every run of `protocol`, for those of `methods` that it has."""
    methods = [method for method in PROTOCOLS[protocol].methods if method in methods]
    splits = list_hospital_splits(protocol, hospitals, dg_source_count)
    splits.sort(key=lambda split: split[1])  # by target
    jobs = []
    for seed in seeds:
        for index, (sources, targets) in enumerate(splits):
            for rare, ratio in list_target_proportions(protocol, class_count, index + seed):
                jobs += [Job(protocol, m, sources, targets, seed, rare, ratio) for m in methods]
    return jobs


def list_hospital_splits(
    protocol: str, hospitals: Sequence[str], dg_source_count: int
) -> list[HospitalSplit]:
    def list_others(names: Sequence[str]) -> tuple[str, ...]:
        return tuple(name for name in hospitals if name not in names)

    dg_sources = [names for names in combinations(hospitals, dg_source_count) if list_others(names)]
    if protocol == "dg":
        return [(sources, list_others(sources)) for sources in dg_sources]
    if protocol == "dg-in-domain":
        return [(sources, sources) for sources in dg_sources]
    if protocol in ("in-domain", "slide-in-domain"):
        return [((name,), (name,)) for name in hospitals]
    if protocol == "multi-source":
        return [(list_others([name]), (name,)) for name in hospitals if len(hospitals) > 2]
    return [((source,), (target,)) for source, target in permutations(hospitals, 2)]


def list_target_proportions(
    protocol: str, class_count: int, offset: int
) -> list[tuple[int, float]]:
    """The values of `rare` and `ratio` for one pair of hospitals."""
    if protocol == "unbalanced":  # not in the paper: the rare class alternates with `offset`
        return [(offset % class_count, UNBALANCED)]
    if protocol == "shift":
        ratios = list_shift_ratios(class_count)
        return [(rare, ratio) for ratio in ratios for rare in range(class_count)]
    return [(0, BALANCED)]


def list_shift_ratios(class_count: int) -> list[float]:
    """70/30, 90/10, 98/2, one class absent, and one alone, which with two classes is the same."""
    ratios = [UNBALANCED, 1 / 9, 1 / 49, ABSENT]
    return ratios if class_count == 2 else [*ratios, ALONE]


def lacks_class(ratio: float) -> bool:
    """Such a target is scored on itself: a balanced test set would hide an invented class."""
    return ratio in (ABSENT, ALONE)


def describe_ratio(ratio: float, class_count: int) -> str:
    if lacks_class(ratio):
        return "one class" if ratio == ALONE or class_count == 2 else "one absent"
    rare_percent = round(100 * ratio / (1 + ratio))
    return f"{100 - rare_percent}/{rare_percent}"


def draw_samples(
    samples: Sequence[Sample],
    size: int,
    seed: int = 0,
    rare_class: str = "",
    ratio: float = BALANCED,
) -> list[Sample]:
    """Up to `size` shuffled samples. `rare_class` has `ratio` times each other class's count."""
    members: dict[str, list[Sample]] = {}
    for sample in samples:
        members.setdefault(normalise_name(sample.label), []).append(sample)
    rare_class = normalise_name(rare_class)
    weights = {label: ratio if label == rare_class else 1.0 for label in sorted(members)}
    if rare_class in weights and ratio == ABSENT:
        del weights[rare_class]
    elif rare_class in weights and ratio == ALONE:
        weights = {rare_class: 1.0}

    available = min(len(members[label]) / weight for label, weight in weights.items())
    count_per_weight = min(size / sum(weights.values()), available)
    rng = np.random.default_rng(seed)
    drawn = []
    for label, weight in weights.items():
        count = max(1, round(count_per_weight * weight))
        drawn += [members[label][index] for index in rng.permutation(len(members[label]))[:count]]
    return [drawn[index] for index in rng.permutation(len(drawn))]


def split_into_folds(
    samples: Sequence[Sample], fold_count: int, seed: int
) -> list[tuple[list[Sample], list[Sample]]]:
    """Up to `fold_count` (train, test) pairs that share no patient or slide.

    Every class is on each training side. Raises InputError if that is impossible.
    """
    labels = [normalise_name(sample.label) for sample in samples]
    groups = [sample.group for sample in samples]
    classes = set(labels)
    group_counts = Counter(label for label, _ in set(zip(labels, groups)))
    fold_count = min(fold_count, *group_counts.values())
    for attempt in range(SPLIT_ATTEMPTS if fold_count > 1 else 0):
        random_state = SPLIT_ATTEMPTS * seed + attempt
        splitter = StratifiedGroupKFold(fold_count, shuffle=True, random_state=random_state)
        folds = list(splitter.split(labels, labels, groups))
        if all(len(test) and {labels[i] for i in train} == classes for train, test in folds):
            return [
                ([samples[i] for i in train], [samples[i] for i in test]) for train, test in folds
            ]
    raise InputError(
        f"{samples[0].hospital} cannot be split: each class needs at least two patients or slides"
    )
