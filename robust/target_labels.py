"""A few labels from the target: which cases to ask for, and how their labels correct the teacher.

If the labels show that the teacher has exchanged classes, they are exchanged back first. The
corrected logits are then the mean of two estimates, since neither is better on all data:

1. The teacher's logits, with their slope and offset fitted to the labels. This moves the boundary.
2. The probe, fitted again with the labelled rows as a further source. This rotates the boundary.

Every constant was chosen on the data sets of docs/results.md.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .probe import fit_probe
from .pseudo_labels import TINY, average_groups

CANDIDATE_COUNT = 20
# The standard deviations of the Gaussian priors in `fit_calibration`
SLOPE_DEVIATION = 0.5
SHIFT_DEVIATION = 0.5
BIAS_DEVIATION = 0.3
ERROR_DEVIATION = 0.5  # of the teacher's mean error in logits, if the labels show one class
MIN_VOTE_MARGIN = 3  # labelled cases, for exchanging two classes
UNIFORM_WEIGHT = 0.1  # of equal proportions, in each estimate of the class proportions
MAX_ITERATIONS = 50
RIDGE_STRENGTH = 0.02  # of the embeddings' total variance, in `fit_to_teacher`
LABEL_LOGIT = 6.0  # of a labelled row's own class; its other classes have 0


def select_label_candidates(p: Tensor, logits: Tensor, count: int = CANDIDATE_COUNT) -> list[int]:
    """The indices of up to `count` cases to label, given pseudo-labels p and the probe's logits.

    Both are (n, C). The pseudo-classes get equal numbers, each spread evenly over the probe's
    margin. The indices alternate between the pseudo-classes, so the first few also cover them.
    """
    pseudo_classes = p.argmax(1, keepdim=True)  # (n, 1)
    other_logits = logits.scatter(1, pseudo_classes, -torch.inf)
    margins = logits.gather(1, pseudo_classes)[:, 0] - other_logits.amax(1)
    sizes = pseudo_classes[:, 0].bincount().tolist()
    rotation = [c for rank in range(count) for c, size in enumerate(sizes) if rank < size]
    class_sequence = rotation[:count]

    order = margins.argsort(stable=True)
    queues = {}
    for c in set(class_sequence):
        members = order[pseudo_classes[order, 0] == c]
        quantiles = (torch.arange(class_sequence.count(c)) + 0.5) / class_sequence.count(c)
        queues[c] = members[(quantiles * len(members)).long()].tolist()
    return [queues[c].pop(0) for c in class_sequence]


def correct_logits(
    logits: Tensor,
    proportions: Tensor,
    z_s: Sequence[Tensor],
    y_s: Sequence[Tensor],
    z_t: Tensor,
    y_t: Tensor,
    target_groups: Tensor | None,
) -> Tensor:
    """The teacher's `logits` (n_t, C), corrected by the labels y_t (n_t,), which are -1 if absent.

    `proportions` (C,) is the pseudo-labels' estimate. A group counts as one label.
    """
    C = logits.shape[1]
    y_t = y_t.to(logits.device)
    is_labelled = y_t >= 0
    logits = logits - logits.mean(1, keepdim=True)
    case_logits, case_index = average_groups(logits, target_groups)  # (cases, C), on the CPU
    case_y = torch.zeros(len(case_logits), dtype=torch.long).scatter_(0, case_index, y_t.cpu())

    relabelling = find_exchanged_classes(case_logits, case_y)  # (C,); usually the identity
    order = relabelling.argsort()
    calibration = fit_calibration(case_logits[:, order], case_y, proportions.cpu()[order])
    corrected = calibration(logits.cpu()[:, order]).to(logits)
    if len(y_t[is_labelled].unique()) > 1:
        y = [*(relabelling[y_k.cpu()] for y_k in y_s), y_t[is_labelled].cpu()]
        probe = fit_probe([*z_s, z_t[is_labelled]], y, C)
        corrected = (corrected + probe(z_t)) / 2
    corrected[is_labelled] = LABEL_LOGIT * F.one_hot(y_t[is_labelled], C).to(logits)
    return corrected


def find_exchanged_classes(logits: Tensor, y: Tensor) -> Tensor:
    """The class (C,) that the labels y give to each class of `logits`, if that is a permutation.

    Otherwise it is the identity. The logits are centred, so that a shift does not decide the vote.
    """
    C = logits.shape[1]
    predictions = (logits - logits.mean(0)).argmax(1)
    votes = (predictions * C + y)[y >= 0].bincount(minlength=C * C).view(C, C)
    is_outvoted = votes.amax(1) - votes.diag() >= MIN_VOTE_MARGIN
    relabelling = torch.where(is_outvoted, votes.argmax(1), torch.arange(C))
    return relabelling if len(relabelling.unique()) == C else torch.arange(C)


def fit_calibration(logits: Tensor, y: Tensor, proportions: Tensor) -> Callable[[Tensor], Tensor]:
    """The most probable  x -> (1 + slope) (x - mean) + (1 + shift) mean + bias,  given labels y.

    `mean` (C,) is that of the cases' `logits`. Labels of one class only move the boundary: any
    slope and class proportions would explain them.
    """
    mean = logits.mean(0)
    labelled_logits = logits[y >= 0]
    y = y[y >= 0]
    has_several_classes = len(y.unique()) > 1
    parameters = torch.zeros(2 + len(mean), requires_grad=True)  # each has a standard normal prior
    slope_deviation, bias_deviation = SLOPE_DEVIATION, BIAS_DEVIATION
    if not has_several_classes:  # the bias alone must cover the teacher's errors on the labels
        slope_deviation = 0.0
        errors = labelled_logits.amax(1) - labelled_logits[:, y[0]]
        bias_deviation += ERROR_DEVIATION * float(errors.mean())

    def transform_logits(x: Tensor) -> Tensor:
        slope = slope_deviation * parameters[0]
        shift = SHIFT_DEVIATION * parameters[1]
        return (1 + slope) * (x - mean) + (1 + shift) * mean + bias_deviation * parameters[2:]

    # The logits assume equally frequent classes, but the labels follow the target's proportions.
    log_prior = compute_log_prior(proportions)
    optimizer = torch.optim.LBFGS(
        [parameters], max_iter=MAX_ITERATIONS, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        posterior_logits = transform_logits(labelled_logits) + log_prior
        loss = F.cross_entropy(posterior_logits, y, reduction="sum")
        loss = loss + parameters.square().sum() / 2
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    parameters.requires_grad_(False)
    if not has_several_classes:
        return transform_logits
    corrected_proportions = (transform_logits(logits) + log_prior).softmax(1).mean(0)
    offset = log_prior - compute_log_prior(corrected_proportions)
    return lambda x: transform_logits(x) + offset


def compute_log_prior(proportions: Tensor) -> Tensor:
    return ((1 - UNIFORM_WEIGHT) * proportions + UNIFORM_WEIGHT / len(proportions)).log()


@torch.no_grad()
def fit_to_teacher(g: nn.Linear, z: Tensor, teacher_logits: Tensor) -> None:
    """Add to g the ridge regression, on the adapted target z (n, d), of its error from the teacher.

    Training weighs the teacher against the sources. This step lets the target's labels win.
    """
    errors = (teacher_logits - g(z)).cpu().double()
    errors -= errors.mean(1, keepdim=True)  # a row's probabilities do not depend on its mean logit
    mean = z.mean(0).cpu().double()
    centred = z.cpu() - mean
    S = centred.T @ centred
    ridge = RIDGE_STRENGTH * S.trace() + TINY
    W = torch.linalg.solve(S + ridge * torch.eye(len(S)), centred.T @ errors).T  # (C, d)
    g.weight.add_(W.to(g.weight))
    g.bias.add_((errors.mean(0) - W @ mean).to(g.bias))
