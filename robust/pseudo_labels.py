"""Pseudo-labels for a target, from frozen embeddings. Not in the paper. Needs only torch.

    labels = estimate_pseudo_labels([z_s], [y_s], z_t)
    if labels.is_reliable:  # otherwise keep the frozen classifier; labels.reason says why
        train_on(z_t, labels.p)

The paper's pseudo-labels come from the classifier in training, so they reinforce their own errors.
These do not change during training. They are made in four parts:

1. Project every row on the sources' linear discriminant.
2. Average each target row's projection with those of its nearest neighbours in the target.
3. Fit a Gaussian mixture whose means are the sources' class means, shifted and scaled. A shift can
   be mistaken for a change of class proportions, so several fits are made and weighted.
4. A mixture can also split one class in two. The labels are reliable only if most of the weight is
   on fits whose classes are too far apart for that.

Every constant was chosen on the data sets of docs/results.md.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_CLASS_COUNT = 500
MAX_WIDTH = 8192  # the discriminant inverts a (d, d) matrix
MAX_FIT_ROWS = 2048  # the graph and the mixture use a random sample of at most this many rows
BLOCK_ROWS = 4096  # rows processed at a time, which bounds memory
MIN_IMPURITY = 0.1  # keeps `overlap` small for a target of one class


class PseudoLabels(NamedTuple):
    p: Tensor  # (n_t, C): posterior probabilities, which include the class proportions
    log_likelihood: Tensor  # (n_t, C), at most 0: the evidence to add to a classifier's logits
    excess_shift: Tensor  # (d,): to subtract from z_t before that classifier; 0 for a small shift
    proportions: Tensor  # (C,): the estimated class proportions
    overlap: float  # 0 for distinct classes, up to 1; `proportions` is imprecise unless it is small
    confidence: float  # in [0, 1]: the total weight of the fits that show distinct classes
    is_reliable: bool
    reason: str  # why `is_reliable` has its value, as a clause


@torch.no_grad()
def estimate_pseudo_labels(
    z_s: Sequence[Tensor],
    y_s: Sequence[Tensor],
    z_t: Tensor,
    target_groups: Tensor | None = None,
    source_groups: Sequence[Tensor | None] | None = None,
    class_count: int | None = None,
) -> PseudoLabels:
    """Label the target's embeddings z_t (n_t, d).

    z_s and y_s hold each source's embeddings (n, d) and integer labels (n,). Rows with one id in
    `target_groups` (n_t,), or in an entry of `source_groups`, share a label, as a slide's rows do.
    `class_count` defaults to the highest label plus 1. The result is on the device of z_t.
    Raises ValueError above MAX_CLASS_COUNT or MAX_WIDTH.
    """
    class_count = class_count or 1 + max(int(y.max()) for y in y_s)
    validate_size(class_count, z_t.shape[1])
    source = describe_sources(z_s, y_s, source_groups or [None] * len(z_s), class_count)

    z, group_index = average_groups(z_t, target_groups)  # (n, d), one row for each group
    sample = sample_fit_rows(len(z))
    scores, smoothed_scores = project_and_smooth(z, sample, source)  # (n, r) each

    fits = fit_mixtures(smoothed_scores[sample], source.mu)
    weights = weight_fits(fits, smoothed_scores[sample], source.mu)
    is_distinct = torch.tensor(
        [shows_distinct_classes(fit, scores[sample], source) for fit in fits]
    )
    confidence = float(weights[is_distinct].sum())
    is_reliable = confidence >= MIN_CONFIDENCE
    if is_reliable:
        weights = weights * is_distinct / confidence

    p = scores.new_zeros(len(z), len(source.mu))
    likelihood = torch.zeros_like(p)
    for weight, fit in zip(weights, fits):
        log_density = compute_log_density(smoothed_scores, fit.mixture)
        p += weight * (log_density + fit.mixture.proportions.log()).softmax(1)
        likelihood += weight * log_density.softmax(1)
    proportions = p.mean(0)
    log_likelihood = bound_likelihood(likelihood, proportions * len(sample)).log()
    shift = weights @ torch.stack([fit.mixture.shift for fit in fits])

    def expand_classes(values: Tensor) -> Tensor:
        """(..., classes in the sources) -> (..., C), on the target's device."""
        expanded = values.new_zeros(*values.shape[:-1], class_count)
        expanded[..., source.classes] = values
        return expanded.float().to(z_t.device)

    return PseudoLabels(
        p=expand_classes(p[group_index]),
        log_likelihood=expand_classes(log_likelihood[group_index]),
        excess_shift=compute_excess_shift(shift, proportions, source).float().to(z_t.device),
        proportions=expand_classes(proportions),
        overlap=compute_overlap(p),
        confidence=confidence,
        is_reliable=is_reliable,
        reason=explain_decision(is_reliable, len(z), source),
    )


def validate_size(class_count: int, width: int) -> None:
    """Raise ValueError if there are too many classes, or the embeddings are too wide."""
    if class_count > MAX_CLASS_COUNT:
        raise ValueError(f"there are {class_count} classes, and the limit is {MAX_CLASS_COUNT}")
    if width > MAX_WIDTH:
        raise ValueError(f"the embeddings are {width} wide, and the limit is {MAX_WIDTH}")


def sample_fit_rows(row_count: int) -> Tensor:
    """At most MAX_FIT_ROWS random row indices. The global random state is not used."""
    return torch.randperm(row_count, generator=torch.Generator().manual_seed(0))[:MAX_FIT_ROWS]


def compute_overlap(p: Tensor) -> float:
    """The mean Gini impurity of the rows of p (n, C), over that of their mean."""
    row_impurity = 1 - p.square().sum(1).mean()
    total_impurity = 1 - p.mean(0).square().sum()
    return float((row_impurity / total_impurity.clamp_min(MIN_IMPURITY)).clamp(0, 1))


def average_groups(z: Tensor, groups: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each group's mean row (groups, d) on the CPU, and each row's group index (n,)."""
    z = z.cpu().float()
    if groups is None:
        return z, torch.arange(len(z))
    _, group_index, sizes = groups.cpu().unique(return_inverse=True, return_counts=True)
    sums = z.new_zeros(len(sizes), z.shape[1]).index_add_(0, group_index, z)
    return sums / sizes[:, None], group_index


# ---- 1. The sources' discriminant ----------------------------------------------------------------
#
# The within-class covariance S is shrunk by tr(S^2) / tr(S): the variance of the directions that
# matter, whatever the embedding's width or scale. Further hospitals average out each other's
# peculiarities, so K sources are shrunk K^2 times less, down to MIN_SHRINKAGE.

MIN_SHRINKAGE = 0.05  # of tr(S^2) / tr(S), however many sources there are
MIN_RIDGE = 1e-6  # of the class means' variance: S is 0 with one row in each class
MAX_ROW_WEIGHT = 0.5  # a class with one row cannot leave it out, and is treated as having two
MIN_DEGREES_OF_FREEDOM = 4  # of the within-class variance: the sources' cases minus their classes
TINY = 1e-30  # guards divisions for degenerate input, such as identical rows


class Discriminant(NamedTuple):
    """In float64, on the CPU."""

    means: Tensor  # (C, d); 0 for a class that no source has
    precision: Tensor  # (d, d): the inverse of the shrunk within-class covariance
    row_weights: Tensor  # (n,), over all sources; they sum to 1 in each class


def fit_discriminant(
    z_s: Sequence[Tensor], y_s: Sequence[Tensor], class_count: int
) -> Discriminant:
    """From each source's embeddings (n, d) and labels (n,). Sources and classes weigh the same."""
    y_s = [y.cpu().long() for y in y_s]
    labels = torch.cat(y_s)
    row_weights = torch.cat([1 / y.bincount().double()[y] for y in y_s])
    row_weights /= labels.bincount(row_weights)[labels]
    is_present = labels.bincount(minlength=class_count) > 0

    z_blocks = [block for z in z_s for block in z.split(BLOCK_ROWS)]
    sizes = [len(block) for block in z_blocks]
    blocks = list(zip(z_blocks, labels.split(sizes), row_weights.split(sizes)))
    d = z_s[0].shape[1]
    means = row_weights.new_zeros(class_count, d)
    for z, y, w in blocks:
        means.index_add_(0, y, w[:, None] * z.cpu())
    S = row_weights.new_zeros(d, d)
    for z, y, w in blocks:
        residuals = (z.cpu() - means[y]) * (w[:, None] / is_present.sum()).sqrt()
        S += residuals.T @ residuals

    strength = max(len(z_s) ** -2, MIN_SHRINKAGE)
    shrinkage = strength * S.square().sum() / S.trace().clamp_min(torch.finfo(S.dtype).tiny)
    centred_means = (means - means[is_present].mean(0)) * is_present[:, None]
    ridge = (MIN_RIDGE * centred_means.square().mean()).clamp_min(TINY)
    precision = torch.linalg.inv(S + (shrinkage + ridge) * torch.eye(d))
    return Discriminant(means, precision, row_weights)


class SourceSummary(NamedTuple):
    """What the labeller needs of the sources. C counts only the classes that they have.

    `gap` and `variance` describe the score that tells class a from class b, in units in which the
    two class means are 1 apart. Each row is scored with itself left out of its class mean.
    """

    classes: Tensor  # (C,): their indices
    centre: Tensor  # (d,): the mean of the class means
    centred_means: Tensor  # (C, d)
    whitening: Tensor  # (d, d): u = (z - centre) whitening
    basis: Tensor  # (d, r = C - 1): scores = u basis
    mu: Tensor  # (C, r): the scores of the class means
    gap: Tensor  # (C, C): the difference between the two classes' mean scores
    variance: Tensor  # (C, C): the score's within-class variance
    has_enough_cases: bool  # to estimate that variance


def describe_sources(
    z_s: Sequence[Tensor], y_s: Sequence[Tensor], groups: Sequence[Tensor | None], class_count: int
) -> SourceSummary:
    discriminant = fit_discriminant(z_s, y_s, class_count)
    classes, labels = torch.cat(list(y_s)).cpu().unique(return_inverse=True)
    centre = discriminant.means[classes].mean(0)
    whitening = torch.linalg.cholesky(discriminant.precision)
    centred_means = discriminant.means[classes] - centre
    u_means = centred_means @ whitening  # (C, d)
    basis = torch.linalg.svd(u_means, full_matrices=False).Vh[: max(1, len(classes) - 1)].T

    # Leave-one-out scores u . u_mean_c, with a whole group left out at a time.
    score_blocks, label_blocks = [], []
    sizes = [len(y) for y in y_s]
    for z, y, w, ids in zip(
        z_s, labels.split(sizes), discriminant.row_weights.split(sizes), groups
    ):
        z, group_index = average_groups(z, ids)
        y = y.new_zeros(len(z)).scatter_(0, group_index, y)
        w = group_index.bincount(w).clamp_max(MAX_ROW_WEIGHT)
        rows = torch.cat([sample_class(y, c, len(classes)) for c in range(len(classes))])
        u, y, w = (z[rows] - centre) @ whitening, y[rows], w[rows]
        own_contribution = w / (1 - w) * (u * (u - u_means[y])).sum(1)
        score_blocks.append(u @ u_means.T - own_contribution[:, None] * F.one_hot(y, len(classes)))
        label_blocks.append(y)
    scores, y = torch.cat(score_blocks), torch.cat(label_blocks)  # (n, C), (n,)

    class_scores, _ = average_groups(scores, y)  # (C, C): row a is the mean of class a's rows
    residuals = scores - class_scores[y]
    squared_distances = contrast_pairs(u_means @ u_means.T).clamp_min(TINY)
    gap = contrast_pairs(class_scores) / squared_distances
    variance = contrast_pairs(residuals.T @ residuals / len(y)) / squared_distances**2
    return SourceSummary(
        classes=classes,
        centre=centre,
        centred_means=centred_means,
        whitening=whitening,
        basis=basis,
        mu=u_means @ basis,
        gap=gap,
        variance=variance,
        has_enough_cases=len(y) - len(classes) >= MIN_DEGREES_OF_FREEDOM,
    )


def sample_class(y: Tensor, label: int, class_count: int) -> Tensor:
    """Random indices of rows with that label: at most an equal part of MAX_FIT_ROWS."""
    rows = (y == label).nonzero()[:, 0]
    return rows[sample_fit_rows(len(rows))[: math.ceil(MAX_FIT_ROWS / class_count)]]


def contrast_pairs(M: Tensor) -> Tensor:
    """(e_a - e_b)' M (e_a - e_b) for every pair of classes: (C, C) -> (C, C)."""
    return M.diag()[:, None] + M.diag() - M - M.T


# ---- 2. Smoothing over the target's neighbours ---------------------------------------------------
#
# The smoothed scores solve  s = (1 - alpha) scores + alpha A s,  where A averages a row's nearest
# neighbours. A small target has coarse neighbourhoods, so alpha = n / (n + HALF_SMOOTHING_ROWS).

NEIGHBOUR_COUNT = 5
MAX_NEIGHBOUR_FRACTION = 0.25  # of the rows, in a very small target
HALF_SMOOTHING_ROWS = 20
MAX_ALPHA = 0.95
LIKELIHOOD_BOUND_ROWS = 10  # see bound_likelihood


def project_and_smooth(z: Tensor, sample: Tensor, source: SourceSummary) -> tuple[Tensor, Tensor]:
    """The scores (n, r) of the rows z, and those scores smoothed over the rows in `sample`."""
    mean = z[sample].double().mean(0)
    whitening = source.whitening.float()
    projection = source.whitening @ source.basis
    scores = torch.cat([(block - source.centre) @ projection for block in z.split(BLOCK_ROWS)])

    u = (z[sample] - mean).float() @ whitening
    alpha = min(MAX_ALPHA, len(u) / (len(u) + HALF_SMOOTHING_ROWS))
    system = torch.eye(len(u)) - alpha * build_knn_graph(u)
    sample_scores = torch.linalg.solve(system.double(), (1 - alpha) * scores[sample])

    smoothed_scores = scores.clone()
    smoothed_scores[sample] = sample_scores
    is_sampled = torch.zeros(len(z), dtype=torch.bool).index_fill_(0, sample, True)
    for rows in (~is_sampled).nonzero()[:, 0].split(BLOCK_ROWS):
        similarity = (z[rows] - mean).float() @ whitening @ F.normalize(u).T
        neighbours = similarity.topk(min(NEIGHBOUR_COUNT, len(u))).indices
        neighbour_scores = sample_scores[neighbours].mean(1)
        smoothed_scores[rows] = (1 - alpha) * scores[rows] + alpha * neighbour_scores
    return scores, smoothed_scores


def build_knn_graph(u: Tensor) -> Tensor:
    """A (n, n): each row's nearest neighbours by cosine, in both directions. Rows sum to 1."""
    neighbour_count = min(NEIGHBOUR_COUNT, int(MAX_NEIGHBOUR_FRACTION * len(u)))
    if neighbour_count == 0:
        return torch.eye(len(u))
    directions = F.normalize(u)
    similarity = (directions @ directions.T).fill_diagonal_(-torch.inf)
    A = torch.zeros_like(similarity).scatter_(1, similarity.topk(neighbour_count).indices, 1.0)
    return F.normalize(A + A.T, p=1).double()


def bound_likelihood(likelihood: Tensor, class_row_counts: Tensor) -> Tensor:
    """Scale each row of `likelihood` (n, C) to a maximum of 1, and give each class a lower bound.

    Smoothing erases a class that has too few rows to fill a neighbourhood. So the bound falls from
    1 for an absent class, against which there is then no evidence, through 1/4 at
    LIKELIHOOD_BOUND_ROWS, towards 0.
    """
    lower_bound = (LIKELIHOOD_BOUND_ROWS / (LIKELIHOOD_BOUND_ROWS + class_row_counts)) ** 2
    return lower_bound + (1 - lower_bound) * likelihood / likelihood.amax(1, keepdim=True)


# ---- 3. The mixture ------------------------------------------------------------------------------
#
# The model of the smoothed scores s_i, with the sources' class means mu_c:
#
#     s_i ~ sum_c pi_c N(shift + scale mu_c, variance I)
#
# EM raises the mean log-likelihood L, with two weak priors: UNIFORM_PRIOR_WEIGHT pulls pi towards
# equal proportions, and SCALE_PRIOR_WEIGHT pulls the scale towards 1. It has several local optima,
# so it runs from several starts. Each fit gets a weight proportional to exp(m J), where
#
#     J = L + UNIFORM_PRIOR_WEIGHT mean_c(log pi_c)
#           - SCALE_PENALTY log(scale)^2
#           - SHIFT_PENALTY log(1 + |shift|^2 / total variance of s)
#
# and m = min(n, EFFECTIVE_SAMPLE_SIZE), because the model is only approximately true.

UNIFORM_PRIOR_WEIGHT = 0.1
SCALE_PRIOR_WEIGHT = 0.05
SCALE_PENALTY = 0.5
SHIFT_PENALTY = 0.1
EFFECTIVE_SAMPLE_SIZE = 20
SCALE_RANGE = (0.05, 2.0)
MIN_VARIANCE = 1e-4  # of the class means' variance
EM_ITERATIONS = 20
START_CLASS_COUNT = 4  # starts are made for the classes that are predicted most often
DOMINANT_CLASS_ODDS = 7  # against each other class, in the start in which one class dominates


class Mixture(NamedTuple):
    proportions: Tensor  # (C,): pi
    shift: Tensor  # (r,)
    scale: Tensor  # ()
    means: Tensor  # (C, r): shift + scale mu
    variance: Tensor  # ()


class Fit(NamedTuple):
    mixture: Mixture
    responsibilities: Tensor  # (n, C): each row's posterior class probabilities


def fit_mixtures(s: Tensor, mu: Tensor) -> list[Fit]:
    """One fit of the scores s (n, r) from each start, given the sources' class means mu (C, r)."""
    fits = []
    for shift in list_initial_shifts(s, mu):
        nearest_class = torch.cdist(s, shift + mu).argmin(1)
        responsibilities = F.one_hot(nearest_class, len(mu)).to(s.dtype)
        for _ in range(EM_ITERATIONS):
            mixture = run_m_step(s, mu, responsibilities)
            responsibilities = run_e_step(s, mixture)
        fits.append(Fit(mixture, responsibilities))
    return fits


def list_initial_shifts(s: Tensor, mu: Tensor) -> Tensor:
    """(starts, r): no shift, and the shift that each of several guesses at the proportions implies.

    The guesses are equal proportions, and a frequent class being dominant, alone or absent.
    """
    C = len(mu)
    predicted_counts = torch.cdist(s, mu).argmin(1).bincount(minlength=C)
    frequent_classes = predicted_counts.argsort(descending=True, stable=True)[:START_CLASS_COUNT]
    alone = F.one_hot(frequent_classes, C).to(s.dtype)
    dominant = 1 + (DOMINANT_CLASS_ODDS - 1) * alone
    guesses = torch.cat([s.new_ones(1, C), dominant, alone, 1 - alone]).unique(dim=0)
    shifts = s.mean(0) - F.normalize(guesses, p=1) @ mu
    return torch.cat([torch.zeros_like(shifts[:1]), shifts])


def run_e_step(s: Tensor, mixture: Mixture) -> Tensor:
    """The responsibilities (n, C)."""
    return (compute_log_density(s, mixture) + mixture.proportions.log()).softmax(1)


def run_m_step(s: Tensor, mu: Tensor, responsibilities: Tensor) -> Mixture:
    """The parameters that best explain s (n, r), given the responsibilities (n, C)."""
    fractions = responsibilities.mean(0)  # (C,)
    proportions = (fractions + UNIFORM_PRIOR_WEIGHT / len(mu)) / (1 + UNIFORM_PRIOR_WEIGHT)

    # The scale is the slope of a regression of each row's score on its class's source mean.
    mu_variance = mu.square().sum(1).mean() + TINY
    covariance, between_variance = compute_regression_moments(s, mu, responsibilities)
    prior = SCALE_PRIOR_WEIGHT * mu_variance
    scale = ((covariance + prior) / (between_variance + prior)).clamp(*SCALE_RANGE)
    shift = s.mean(0) - scale * fractions @ mu

    total_variance = s.var(0, correction=0).sum()
    residual_variance = total_variance - 2 * scale * covariance + scale**2 * between_variance
    variance = residual_variance / s.shape[1] + MIN_VARIANCE * mu_variance
    return Mixture(proportions, shift, scale, shift + scale * mu, variance)


def compute_regression_moments(
    s: Tensor, mu: Tensor, responsibilities: Tensor
) -> tuple[Tensor, Tensor]:
    """Cov(s, mu[class]) and Var(mu[class]), over the rows and summed over the dimensions."""
    fractions = responsibilities.mean(0)
    centred_mu = mu - fractions @ mu
    covariance = (responsibilities @ centred_mu * s).sum(1).mean()
    return covariance, fractions @ centred_mu.square().sum(1)


def compute_log_density(s: Tensor, mixture: Mixture) -> Tensor:
    """log N(s_i; mean_c, variance I), (n, C)."""
    squared_distances = torch.cdist(s, mixture.means).square()
    normaliser = s.shape[1] * (2 * math.pi * mixture.variance).log()
    return -(squared_distances / mixture.variance + normaliser) / 2


def weight_fits(fits: Sequence[Fit], s: Tensor, mu: Tensor) -> Tensor:
    """Weights (fits,) that sum to 1, from the objective J above."""
    total_variance = s.var(0, correction=0).sum() + MIN_VARIANCE * mu.square().sum(1).mean() + TINY
    objectives = []
    for mixture, _ in fits:
        log_proportions = mixture.proportions.log()
        J = (compute_log_density(s, mixture) + log_proportions).logsumexp(1).mean()
        J += UNIFORM_PRIOR_WEIGHT * log_proportions.mean()
        J -= SCALE_PENALTY * mixture.scale.log() ** 2
        J -= SHIFT_PENALTY * (mixture.shift.square().sum() / total_variance).log1p()
        objectives.append(J)
    return (min(len(s), EFFECTIVE_SAMPLE_SIZE) * torch.stack(objectives)).softmax(0)


# ---- 4. The decision -----------------------------------------------------------------------------
#
# A fit's separation is the distance between its classes in the unsmoothed scores, as a fraction of
# that between the sources' classes. A fit shows distinct classes if all of these hold:
#
#   a. Enough rows are outside its most frequent class.
#   b. Its separation, and the sources' own, are well above the sources' within-class noise.
#   c. It is unlikely to be one class with two subtypes, which looks like two close classes under a
#      large shift. So the required separation rises with the shift, unless many rows form clear
#      clusters.

MIN_CONFIDENCE = 0.8  # the weight of such fits that makes the labels reliable
MIN_MINORITY_FRACTION = 0.05
MIN_MINORITY_ROWS = 5
MIN_SIGNAL_TO_NOISE = 1.5  # in the sources' within-class standard deviations
MIN_SEPARATION = 0.4
EXTRA_SEPARATION = 0.3  # required in full at LARGE_SHIFT
LARGE_SHIFT = 0.5  # of the sources' class distance: it takes a class mean to the probe's boundary
MIN_CLUSTER_ROWS = 50
# Over the root mean square distance of a target row from its cluster's mean. Cutting one Gaussian
# in half gives 2.7.
MIN_CLUSTER_DISTANCE = 3.5


def shows_distinct_classes(fit: Fit, scores: Tensor, source: SourceSummary) -> bool:
    """Conditions a to c, for the unsmoothed `scores` (n, r) of the rows of `fit`."""
    fractions = fit.responsibilities.mean(0)
    minority_rows = float(1 - fractions.max()) * len(scores)
    if minority_rows < max(MIN_MINORITY_ROWS, MIN_MINORITY_FRACTION * len(scores)):
        return False

    covariance, between_variance = compute_regression_moments(
        scores, source.mu, fit.responsibilities
    )
    separation = float(covariance / (between_variance + TINY))
    source_gap, source_deviation = average_source_pairs(source, fractions)
    is_above_noise = min(separation, source_gap) > MIN_SIGNAL_TO_NOISE * source_deviation
    if not (is_above_noise and source.has_enough_cases):
        return False

    class_distance = compute_class_distance(source.mu, fractions)
    within_variance = scores.var(0, correction=0).sum() - separation * covariance
    cluster_distance = separation * class_distance / within_variance.clamp_min(TINY).sqrt()
    if minority_rows >= MIN_CLUSTER_ROWS and cluster_distance >= MIN_CLUSTER_DISTANCE:
        return separation > MIN_SEPARATION
    shift = float(fit.mixture.shift.norm() / class_distance)
    return separation > MIN_SEPARATION + EXTRA_SEPARATION * min(1, shift / LARGE_SHIFT)


def compute_class_distance(mu: Tensor, proportions: Tensor) -> Tensor:
    """The root mean square distance between the means `mu` of two rows of different classes."""
    between_variance = proportions @ (mu - proportions @ mu).square().sum(1)
    different_class_probability = (1 - proportions.square().sum()).clamp_min(TINY)
    return (2 * between_variance / different_class_probability + TINY).sqrt()


def compute_excess_shift(shift: Tensor, proportions: Tensor, source: SourceSummary) -> Tensor:
    """The part of the fitted `shift` (r,) beyond LARGE_SHIFT, as a vector (d,) of embeddings.

    Beyond that, a classifier's logits would outweigh the bounded `log_likelihood`.
    """
    limit = LARGE_SHIFT * compute_class_distance(source.mu, proportions)
    excess = shift * (1 - limit / (shift.norm() + TINY)).clamp_min(0)
    return excess @ source.mu.pinverse() @ source.centred_means


def average_source_pairs(source: SourceSummary, proportions: Tensor) -> tuple[float, float]:
    """The sources' gap and standard deviation, over pairs of different classes in `proportions`."""
    pair_weights = proportions.outer(proportions).fill_diagonal_(0)
    pair_weights /= pair_weights.sum().clamp_min(TINY)
    gap = (pair_weights * source.gap).sum()
    variance = (pair_weights * source.variance).sum()
    return float(gap), float(variance.sqrt())


def explain_decision(is_reliable: bool, row_count: int, source: SourceSummary) -> str:
    if is_reliable:
        return (
            "the target shows distinct classes, so a shift can be told from a change of prevalence"
        )
    gap, deviation = average_source_pairs(source, torch.ones(len(source.mu)))
    if not source.has_enough_cases:
        cause = "the sources have too few cases"
    elif gap <= MIN_SIGNAL_TO_NOISE * deviation:
        cause = "the sources' classes overlap too much"
    elif row_count <= 2 * MIN_MINORITY_ROWS:
        cause = "the target has too few cases"
    else:
        cause = "the target does not show two clearly distinct classes"
    return f"{cause}, so a shift cannot be told from a change of prevalence"
