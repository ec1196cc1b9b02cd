"""RobustAdapter, as a notebook uses it. The oracles are train_da.py and scikit-learn."""

import pickle
import random
import re

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT, build_tiny_timm_model, read_probabilities, run_script
from simulation import make_embeddings, write_feature_table
from sklearn.base import clone, is_classifier
from sklearn.metrics import balanced_accuracy_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from robust import RobustAdapter
from robust.estimator import use_default_dtype
from runtime.config import DA_DEFAULTS

Z_S, Y_S = make_embeddings([40, 40], gap=4.0)
Z_T, Y_T = make_embeddings([70, 30], gap=4.0, shift=4.0, seed=1)
NAMES = np.array(["normal", "tumour"])


@pytest.fixture(scope="module")
def adapter():
    return RobustAdapter().fit(Z_S.numpy(), NAMES[Y_S], Z_T.numpy())


def fit_quickly(*arguments, **keywords):
    return RobustAdapter(steps=3).fit(*arguments, **keywords)


def test_fit_under_shift_predicts_target_classes(adapter):
    p = adapter.predict_proba(Z_T)
    assert adapter.adapted_
    assert balanced_accuracy_score(NAMES[Y_T], adapter.predict(Z_T)) > 0.95
    assert np.array_equal(adapter.classes_[p.argmax(1)], adapter.predict(Z_T))
    assert np.allclose(p.sum(1), 1)
    assert adapter.transform(Z_T).shape == Z_T.shape


def test_fit_with_default_parameters_equals_train_da(adapter, tmp_path):
    table = write_feature_table(tmp_path, {"A": (Z_S, Y_S), "T": (Z_T, Y_T)})
    run_script(
        "train_da.py --source A --target T --device cpu --data", table, "--out", tmp_path / "run"
    )
    assert np.allclose(adapter.predict_proba(Z_T), read_probabilities(tmp_path / "run"), atol=1e-4)
    parameters = adapter.get_params()
    parameters["seed"] = parameters.pop("random_state")
    assert parameters == {name: getattr(DA_DEFAULTS, name) for name in parameters}


@pytest.mark.parametrize(
    "convert",
    [
        lambda z: z.double().numpy(),
        lambda z: np.asfortranarray(z.numpy()),
        lambda z: z.clone().requires_grad_(),
        lambda z: z.tolist(),
        lambda z: pd.DataFrame(z.numpy(), index=range(len(z), 0, -1)),
    ],
)
def test_fit_with_each_array_type_gives_same_probabilities(convert):
    expected = fit_quickly(Z_S, Y_S, Z_T).predict_proba(Z_T)
    actual = fit_quickly(convert(Z_S), Y_S, convert(Z_T)).predict_proba(convert(Z_T))
    assert np.array_equal(actual, expected)


@pytest.mark.parametrize(
    "classes", [[False, True], [-1, 7], [0.5, 2.0], [1, "a"], [(0, 1), (1, 0)]]
)
@pytest.mark.parametrize("convert", [list, pd.Series])
def test_predict_with_any_labels_returns_those_labels(classes, convert):
    fitted = fit_quickly(Z_S, convert([classes[c] for c in Y_S]), Z_S)
    assert set(fitted.classes_.tolist()) == set(classes)
    assert fitted.predict(Z_S[[0, -1]]).tolist() == classes


def test_predict_with_reordered_columns_matches_them_by_name():
    source, target = (pd.DataFrame(z.numpy()).add_prefix("f") for z in (Z_S, Z_T))
    fitted = fit_quickly(source, Y_S, target)
    assert np.array_equal(fitted.transform(target.iloc[:, ::-1]), fitted.transform(target))
    with pytest.raises(ValueError, match="lacks the column 'f0'"):
        fitted.predict(target.rename(columns={"f0": "age"}))


def test_fit_with_shuffled_rows_gives_same_model():
    order = torch.randperm(len(Z_S))
    actual = fit_quickly(Z_S[order], Y_S[order], Z_T.flip(0)).predict_proba(Z_T)
    assert np.array_equal(actual, fit_quickly(Z_S, Y_S, Z_T).predict_proba(Z_T))


def test_fit_in_inference_mode_has_no_side_effects(capfd):
    z_s = Z_S.numpy().copy()
    states = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    with torch.inference_mode():
        fitted = fit_quickly(z_s, Y_S, Z_T, y_target=[0, *[None] * 98, 1])
    assert fitted.adapted_
    assert torch.equal(torch.get_rng_state(), states[0])
    assert np.array_equal(np.random.get_state()[1], states[1])
    assert random.getstate() == states[2]
    assert np.array_equal(z_s, Z_S)
    assert capfd.readouterr() == ("", "")


def test_adapter_after_pickle_and_clone_predicts_the_same(adapter):
    expected = adapter.predict_proba(Z_T)
    assert np.array_equal(pickle.loads(pickle.dumps(adapter)).predict_proba(Z_T), expected)
    pipeline = make_pipeline(FunctionTransformer(), clone(adapter))
    pipeline.fit(Z_S.numpy(), NAMES[Y_S], robustadapter__X_target=Z_T)
    assert is_classifier(pipeline)
    assert np.array_equal(pipeline.predict_proba(Z_T.numpy()), expected)


def test_fit_with_numpy_parameters_and_float64_default_gives_same_model():
    expected = fit_quickly(Z_S, Y_S, Z_T).predict_proba(Z_T)
    with use_default_dtype(torch.float64):
        fitted = RobustAdapter(steps=np.int64(3), random_state=np.int64(0)).fit(Z_S, Y_S, Z_T)
        assert torch.get_default_dtype() == torch.float64
        assert np.array_equal(fitted.predict_proba(Z_T), expected)


def test_fit_with_single_class_target_keeps_embeddings():
    fitted = RobustAdapter().fit(Z_S, Y_S, Z_T[Y_T == 0])
    assert not fitted.adapted_
    assert "Kept the frozen probe" in fitted.decision_
    assert np.array_equal(fitted.transform(Z_T), Z_T)


@pytest.mark.parametrize("missing", [None, np.nan, pd.NA])
def test_fit_with_groups_spreads_each_label_over_its_group(missing):
    groups = [f"slide{index // 5}" for index in range(100)]
    one_row_each = ["normal", *[missing] * 98, "tumour"]
    whole_groups = ["normal"] * 5 + [missing] * 90 + ["tumour"] * 5
    keywords = {"target_groups": groups, "source_domains": ["A", "B"] * 40}
    first, second = (
        fit_quickly(Z_S, NAMES[Y_S], Z_T, y_target=pd.Series(labels), **keywords)
        for labels in (one_row_each, whole_groups)
    )
    assert "the target's labels" in first.decision_
    assert np.array_equal(first.predict_proba(Z_T), second.predict_proba(Z_T))


def make_overflowed(z):
    z = z.clone()
    z[3, 0] = 65504
    return z


@pytest.mark.parametrize(
    "keywords, message",
    [
        ({"X_source": Z_S[:, 0]}, "X_source must have the shape"),
        ({"X_source": Z_S * torch.nan}, "X_source has NaN"),
        ({"X_source": make_overflowed(Z_S)}, "row 3 of X_source"),
        ({"X_source": [["a"]] * 80}, "only numbers"),
        ({"X_source": torch.ones(80, 8193), "X_target": torch.ones(2, 8193)}, "limit is 8192"),
        ({"X_target": Z_T[:, :5]}, "X_target has 5 features"),
        ({"y_source": Y_S[:5]}, "each of 80 rows"),
        ({"y_source": np.eye(2)[Y_S]}, "one column"),
        ({"y_source": [0] * 80}, "two classes"),
        ({"y_target": [-1] * 100}, "the class -1"),
        ({"y_target": Y_T, "target_groups": [0] * 100}, "share a label"),
        ({"target_groups": [None] * 100}, "no value in row 0"),
    ],
)
def test_fit_with_bad_input_names_argument(keywords, message):
    with pytest.raises(ValueError, match=message):
        fit_quickly(**{"X_source": Z_S, "y_source": Y_S, "X_target": Z_T} | keywords)


def test_predict_before_fit_raises():
    with pytest.raises(ValueError, match="not fitted"):
        RobustAdapter().predict(Z_T)


def read_documented_examples():
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs/library.md").read_text(), re.DOTALL)


def test_documented_estimator_example_predicts_target():
    variables = {"X_source": Z_S.numpy(), "y_source": NAMES[Y_S], "X_target": Z_T.numpy()}
    exec(read_documented_examples()[0], variables)
    assert balanced_accuracy_score(NAMES[Y_T], variables["labels"]) > 0.95


def test_documented_timm_loop_trains_lora_and_predicts_target():
    y = torch.arange(64) % 2
    x_s, x_t = torch.randn(2, 64, 3, 32, 32) * 0.3 + y[:, None, None, None] * torch.randn(3, 32, 32)
    variables = {"f": build_tiny_timm_model().eval(), "x_s": x_s, "y_s": y, "x_t": x_t}
    exec(read_documented_examples()[1], variables)
    f, g = variables["f"], variables["g"]
    assert f.blocks[-1].attn.qkv.B.any()
    assert torch.equal(g(f(x_t)).argmax(1), y)
