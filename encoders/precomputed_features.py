"""Feature files in place of an encoder. A file is a slide, and each row a patch with its label."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from tqdm import tqdm

import data
from data import Sample
from inputs.feature_files import ValidatedFeatures, read_feature_file

PREDICTION_CHUNK_ROWS = 2048


@dataclass
class PrecomputedFeatures:
    """An EmbeddingSource."""

    files: ValidatedFeatures
    device: torch.device
    dtype: torch.dtype = torch.float32

    @property
    def d(self) -> int:
        return self.files.info.d

    def __str__(self) -> str:
        return f"{self.files.info.encoder or 'stored'} features, {self.d} wide, on {self.device}"

    def list_rows(self, samples: Sequence[Sample], equal_counts: bool = True) -> list[Sample]:
        """One Sample for each sampled row of each file.

        With `equal_counts`, small slides repeat their rows, so that all slides weigh the same.
        """
        sizes = [len(self.files.sampled_rows[sample.file]) for sample in samples]
        largest_size = max(sizes)
        rows = []
        for sample, size in zip(samples, sizes):
            sample = sample._replace(slide=sample.slide or sample.file)
            count = largest_size if equal_counts else size
            rows += [sample._replace(row_index=index % size) for index in range(count)]
        return rows

    def embed_rows(self, rows: Sequence[Sample]) -> Tensor:
        sampled_rows = self.files.sampled_rows
        return torch.stack([sampled_rows[row.file][row.row_index] for row in rows]).to(self.device)

    def load_bag(self, file: str) -> Tensor:
        """All rows (N, d) of a file, on the host."""
        if file in self.files.cached_bags:
            return self.files.cached_bags[file]
        bag, _ = read_feature_file(file)
        return bag

    @torch.no_grad()
    def predict_samples(
        self, models: Sequence[nn.Module], samples: Sequence[Sample], sampled_only: bool = False
    ) -> list[Tensor]:
        """Each model's output for each row, or for each file its mean output over the file's rows.

        With `sampled_only`, that mean is over the sampled rows, so no file is read again.
        """
        if samples[0].row_index is not None:
            z = self.embed_rows(samples)
            return [model(z) for model in models]

        load_rows = self.files.sampled_rows.__getitem__ if sampled_only else self.load_bag
        bags = data.prefetch_in_threads(load_rows, [sample.file for sample in samples], workers=1)
        options = {"leave": False, "delay": 2, "unit": "file", "disable": None}
        means: list[list[Tensor]] = [[] for _ in models]
        for bag in tqdm(bags, "predicting", len(samples), **options):
            chunks = bag.to(self.device).split(PREDICTION_CHUNK_ROWS)
            for model, model_means in zip(models, means):
                chunk_sums = torch.stack([model(chunk).sum(0) for chunk in chunks])
                model_means.append(chunk_sums.sum(0) / len(bag))
        return [torch.stack(model_means) for model_means in means]
