"""The frozen baseline: a linear discriminant with a strongly shrunk covariance.

The paper does not say which linear classifier it uses. A weakly regularised one learns its source's
slides, and adaptation then takes the credit for undoing that. This one has nothing to tune.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .pseudo_labels import BLOCK_ROWS, MAX_ROW_WEIGHT, fit_discriminant

ABSENT_CLASS_LOGIT = -1e4
LOGIT_SCALES = torch.logspace(-4, 2, 121)  # the candidates, over the class means' typical distance
MIN_MEAN_DISTANCE = 1e-6
OUTLIER_RATIO = 10  # see find_outliers


@torch.no_grad()
def fit_probe(z: Sequence[Tensor], y: Sequence[Tensor], class_count: int) -> nn.Linear:
    """From each source's embeddings (n, d) and labels (n,). Sources and classes weigh the same."""
    means, precision, row_weights = fit_discriminant(z, y, class_count)
    labels = torch.cat(list(y)).cpu().long()
    is_present = labels.bincount(minlength=class_count) > 0
    centre = means[is_present].mean(0)
    mu = (means - centre) * is_present[:, None]  # (C, d)
    W = mu @ precision
    b = -W @ centre - (W * mu).sum(1) / 2

    # Shrinkage flattens the logits, so fit one temperature. Use about BLOCK_ROWS rows, each scored
    # with itself left out of its class mean.
    stride = len(labels) // BLOCK_ROWS + 1
    sizes = [len(z_k) for z_k in z]
    x = torch.cat([z_k[::stride].cpu() for z_k in z])
    c = torch.cat([part[::stride] for part in labels.split(sizes)])
    w = torch.cat([part[::stride] for part in row_weights.split(sizes)])
    residuals = x - means[c]
    squared_distances = (residuals @ precision * residuals).sum(1)
    own_contribution = squared_distances * ((1 - w.clamp_max(MAX_ROW_WEIGHT)) ** -2 - 1) / 2
    one_hot = F.one_hot(c, class_count)
    logits = (x.double() @ W.T + b - own_contribution[:, None] * one_hot)[:, is_present]

    # Laplace's rule smooths the labels, or separable classes would have no finite optimum.
    smoothing = class_count / (len(labels) + class_count)
    targets = ((1 - smoothing) * one_hot[:, is_present] + smoothing / is_present.sum()).double()

    def compute_loss(scale: Tensor) -> float:
        return float(w @ F.cross_entropy(scale * logits, targets, reduction="none"))

    scales = LOGIT_SCALES / (W * mu).sum(1).mean().sqrt().clamp_min(MIN_MEAN_DISTANCE)
    scale = min(scales, key=compute_loss)

    # Built on the meta device, so that no random numbers are drawn.
    probe = nn.Linear(W.shape[1], class_count, device="meta")
    bias = torch.where(is_present, scale * b, ABSENT_CLASS_LOGIT)
    probe.load_state_dict({"weight": (scale * W).float(), "bias": bias.float()}, assign=True)
    return probe.to(z[0].device).requires_grad_(False)


def find_outliers(magnitudes: Tensor) -> list[int]:
    """The cases whose largest absolute value, in `magnitudes` (n,), is far above most others'.

    One such value would dominate the covariance and a class mean, and take the probe to chance.
    """
    upper_quartile = magnitudes.sort().values[3 * (len(magnitudes) - 1) // 4]
    is_outlier = (magnitudes > OUTLIER_RATIO * upper_quartile) & (upper_quartile > 0)
    return is_outlier.nonzero()[:, 0].tolist()
