"""Simulated hospitals, and the recipes applied to them without a command."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from helpers import write_table
from safetensors.torch import save_file
from torch import nn

from data import Sample
from robust.probe import fit_probe
from robust.pseudo_labels import PseudoLabels, estimate_pseudo_labels
from runtime.config import Settings
from train_da import adapt_encoder
from training import robust_recipe
from training.batches import create_batches
from training.domains import Domain
from training.metrics import compute_metrics
from training.model import PatchClassifier, build_model

# ---- Inputs --------------------------------------------------------------------------------------


def make_labels(counts):
    """Return sorted labels, with counts[c] rows of class c."""
    return torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))


def make_embeddings(counts, gap=6.0, shift=0.0, d=32, seed=0):
    """Return z and y. Class c lies `gap` along axis c; `shift` is added to axes 0 and d - 1."""
    y = make_labels(counts)
    generator = torch.Generator().manual_seed(seed)
    z = torch.randn(len(y), d, generator=generator) + gap * F.one_hot(y, d)
    z[:, [0, -1]] += shift
    return z, y


def make_anisotropic_embeddings(counts, d=16, gap=2.0, seed=0):
    """Return z and y. Class c lies `gap` along axis c, and later axes have more noise."""
    y = make_labels(counts)
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(len(y), d, generator=generator) * torch.linspace(1, 2, d)
    return noise + gap * F.one_hot(y, d) + 3, y


def make_predictions(y, is_correct):
    """Return one-hot probabilities (n, 2) that predict the binary labels y where `is_correct`."""
    return torch.eye(2)[torch.where(torch.as_tensor(is_correct), y, 1 - y)]


def make_samples(files):
    """Return an unlabelled Sample of hospital A for each of `files`."""
    return [Sample(str(file), str(file), "A") for file in files]


def make_domain(z, y=None):
    """Return a Domain of the embeddings z, whose files do not exist. Without y, it is a target."""
    return Domain(make_samples(range(len(z))), z, y)


def write_feature_table(directory, hospitals):
    """Write a feature file for each row of each hospital's (z, y). Return the table's path."""
    rows = []
    for hospital, (z, y) in hospitals.items():
        for index, (embedding, label) in enumerate(zip(z, y.tolist())):
            filename = f"{hospital}{index}.safetensors"
            save_file({"features": embedding.clone()}, directory / filename)
            rows.append([filename, hospital, f"class{label}"])
    return write_table(directory / "bags.csv", rows)


# ---- Pseudo-labels -------------------------------------------------------------------------------


def label_target(counts, gap=6.0, shift=0.0, seed=1, d=32):
    """Return the pseudo-labels and the true labels of a target, given one balanced source."""
    z_s, y_s = make_embeddings([40] * len(counts), gap, d=d)
    z_t, y_t = make_embeddings(counts, gap, shift, d, seed)
    return estimate_pseudo_labels([z_s], [y_s], z_t), y_t


def compute_accuracy(labels, y):
    """Return the fraction of the PseudoLabels `labels` that equal y."""
    return (labels.p.argmax(1) == y).float().mean()


# ---- Training the projection head ----------------------------------------------------------------


class StubEncoder(NamedTuple):
    """The attributes of an EmbeddingSource that training the head reads."""

    d: int
    device: torch.device = torch.device("cpu")
    dtype: torch.dtype = torch.float32


class HeadResult(NamedTuple):
    model: PatchClassifier
    probe: nn.Linear
    log: list[dict]
    pseudo_labels: PseudoLabels | None = None  # only in the default recipe's adaptation


def train_head(sources, z_t, **options):
    """Train on each source's (z, y), with the settings `options`. If z_t is None, generalise."""
    settings = Settings(adapter="head", device="cpu", **options)
    z_s, y_s = zip(*sources)
    class_count = 1 + int(y_s[0].max())
    encoder = StubEncoder(d=z_s[0].shape[1])
    domains = [make_domain(z, y) for z, y in sources]
    probe = fit_probe(z_s, y_s, class_count)

    if settings.recipe == "paper":
        model = build_model(encoder, domains, class_count, settings)
        batches = create_batches(model, [*domains, make_domain(z_t)], encoder, settings)
        adapt_encoder(model.f, model.g, batches, settings)
        return HeadResult(model, probe, batches.logger.log)
    if z_t is None:
        model, log = robust_recipe.generalise_model(encoder, domains, probe, settings)
        return HeadResult(model, probe, log)
    result = robust_recipe.adapt_model(encoder, domains, make_domain(z_t), probe, settings)
    return HeadResult(result.model, probe, result.log, result.teacher.pseudo_labels)


def train_and_score(
    counts, shift=0.0, gap=4.0, source_count=1, metric="balanced_accuracy", **options
):
    """Return `metric` of the head and of the probe, on a balanced sample of the target.

    `counts` holds the size of each class in the target. If it is empty, training sees no target.
    """
    class_count = len(counts) or 2
    sources = [make_embeddings([60] * class_count, gap, seed=10 + k) for k in range(source_count)]
    z_t = make_embeddings(counts, gap, shift, seed=1)[0] if counts else None
    result = train_head(sources, z_t, **options)
    z, y = make_embeddings([200] * class_count, gap, shift, seed=2)
    adapted = compute_metrics(y, result.model(z).softmax(1))
    frozen = compute_metrics(y, result.probe(z).softmax(1))
    return adapted[metric], frozen[metric]
