"""A hospital as training sees it. A target's labels are dropped here."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

import data
from data import Sample
from encoders.embedding_source import EmbeddingSource


class Domain(NamedTuple):
    rows: list[Sample]  # without labels
    z: Tensor  # frozen embeddings, (n, d)
    y: Tensor | None  # labels (n,), or None for a target
    groups: Tensor | None = None  # (n,): rows of one feature file share an id, and so a label

    def get_labels(self) -> Tensor:
        assert self.y is not None, "a target has no labels"
        return self.y

    def list_files(self) -> list[Sample]:
        """One row of each file, in the order of the ids in `groups`."""
        return list({row.file: row for row in self.rows}.values())


def build_domain(
    encoder: EmbeddingSource, rows: Sequence[Sample], classes: Sequence[str] | None
) -> Domain:
    """Embed `rows`, which come from `encoder.list_rows`. Without `classes`, it is a target."""
    y = None if classes is None else data.encode_labels(rows, classes)
    groups = None
    if rows[0].row_index is not None:
        groups = data.factorize_names(row.file for row in rows)
    unlabelled_rows = [row._replace(label="") for row in rows]
    return Domain(unlabelled_rows, encoder.embed_rows(rows), y, groups)
