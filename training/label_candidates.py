"""Writes label_candidates.csv: the target's cases to label for --target-labels."""

import os

import torch
from torch import Tensor, nn

from inputs.target_labels import TargetLabels
from robust.pseudo_labels import average_groups
from robust.target_labels import CANDIDATE_COUNT, select_label_candidates
from storage.filenames import LABEL_CANDIDATES
from storage.output_directory import OutputDirectory
from training.domains import Domain


def write_label_candidates(
    output: OutputDirectory,
    target: Domain,
    probe: nn.Linear,
    pseudo_labels: Tensor | None,
    target_labels: TargetLabels,
) -> None:
    """An edited file is left as it is."""
    path = output.path / LABEL_CANDIDATES
    if os.path.lexists(path) and not output.is_tracked(LABEL_CANDIDATES):
        print(f"{path} has been edited, so it stays as it is")
        return
    samples = target.list_files()
    indices = choose_candidates(target, probe, pseudo_labels, target_labels)
    rows = [[samples[index].path, ""] for index in indices]
    output.write_csv(LABEL_CANDIDATES, [["path", "label"], *rows])


@torch.no_grad()
def choose_candidates(
    target: Domain,
    probe: nn.Linear,
    pseudo_labels: Tensor | None,
    target_labels: TargetLabels,
    count: int = CANDIDATE_COUNT,
) -> list[int]:
    """Indices into `target.list_files()`. Without `pseudo_labels` (n_t, C), the probe's are used.

    Labelled cases are not chosen. Of feature files, at most one of each patient is.
    """
    samples = target.list_files()
    logits, _ = average_groups(probe(target.z), target.groups)  # (files, C)
    p = logits if pseudo_labels is None else average_groups(pseudo_labels, target.groups)[0]
    is_by_patient = target.groups is not None  # a patient's patches may differ in class
    cases = [s.group if is_by_patient and s.patient else s.file for s in samples]
    labelled_cases = {case for case, sample in zip(cases, samples) if sample.file in target_labels}
    index_by_case = {case: index for index, case in enumerate(cases) if case not in labelled_cases}
    indices = list(index_by_case.values())
    return [indices[i] for i in select_label_candidates(p[indices], logits[indices], count)]
