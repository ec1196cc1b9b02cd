"""The paper's Table 1 and Table 3, to print beside a study's own scores."""

COLUMNS = (("uni", "lung"), ("uni", "kidney"), ("conch-v1.5", "lung"), ("conch-v1.5", "kidney"))
POOLED_RESULT = "93%, p < 0.001"  # pairs improved, and the Wilcoxon test (Section 4.2.1)
SCORES: dict[tuple[str, str], tuple[float | None, ...]] = {
    # By protocol and method: balanced accuracy, in the order of COLUMNS.
    ("in-domain", "frozen"): (82.72, 96.77, 80.50, 93.23),
    ("da", "frozen"): (78.84, 93.28, 76.15, 86.03),
    ("da", "reinhard"): (78.23, 93.88, 73.61, 86.72),
    ("da", "macenko"): (76.16, 95.22, 72.29, 90.32),
    ("da", "head"): (83.9, None, None, None),
    ("da", "lmmd"): (84.88, 96.52, 84.27, 96.85),
    # The paper gives no frozen row for these two protocols, so each is the score minus its gain.
    ("held-out", "frozen"): (79.00, 91.33, 77.22, 83.83),
    ("held-out", "lmmd"): (84.33, 94.10, 82.83, 93.65),
    ("unbalanced", "frozen"): (78.79, 92.47, 76.47, 85.23),
    ("unbalanced", "lmmd"): (80.48, 94.40, 79.00, 91.47),
    ("dg-in-domain", "frozen"): (82.96, None, 83.03, None),
    ("dg", "frozen"): (81.61, None, 80.45, None),
    ("dg", "reinhard"): (79.82, None, 80.01, None),
    ("dg", "macenko"): (78.84, None, 76.66, None),
    ("dg", "head"): (82.5, None, None, None),
    ("dg", "lmmd"): (83.79, None, 82.46, None),
    ("slide-in-domain", "frozen"): (81.48, 89.19, 83.49, 97.37),
    ("slide", "frozen"): (76.22, 95.07, 82.29, 93.85),
    ("slide", "reinhard"): (72.91, 89.33, 81.30, 94.48),
    ("slide", "macenko"): (71.88, 91.40, 79.51, 93.85),
    ("slide", "lmmd"): (88.18, 97.17, 86.63, 92.93),
}


def get_score(protocol: str, method: str, model: str, task: str | None) -> float | None:
    """None if the paper did not run that combination."""
    if (model, task) not in COLUMNS or (protocol, method) not in SCORES:
        return None
    return SCORES[protocol, method][COLUMNS.index((model, task))]
