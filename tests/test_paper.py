"""One test for each row of docs/audit.md, in that order.

Most tests read a recording of a real command, run with the paper's recipe and default settings on
a tiny encoder. Expected values are literals, so that changing a setting fails its test.
"""

import itertools
import math
import random
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchstain
from helpers import (
    build_tiny_timm_model,
    compute_relative_error,
    have_same_weights,
    randomise_parameters,
    read_json,
    read_table,
    run_script,
    write_table,
)
from oracles import (
    build_model_and_reference,
    compute_cosine_schedule,
    compute_cross_entropy,
    compute_deepda_ramp,
    compute_reference_da_loss,
    normalise_logits,
)
from paper_helpers import (
    make_float64_lmmd_inputs,
    make_loss_inputs,
    make_stained_images,
    read_hospital_features,
    record_command,
)
from PIL import Image, ImageDraw
from safetensors.torch import load_file, save_file
from scipy.stats import wilcoxon
from simulation import StubEncoder, make_domain, make_samples
from sklearn import metrics as sklearn_metrics
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from slide_helpers import BACKGROUND_COLOUR, make_tissue_image, write_tiff
from torch import nn

import data
import lmmd
import lora
import vit
from abmil import ABMIL
from bench.baselines import published_lmmd
from encoders.embedding_source import load_embedding_source
from paper import invariance, protocols, stain
from paper.records import compute_p_value
from robust.head import ProjectionHead
from robust.probe import fit_probe
from runtime.arguments import parse_reproduce_args
from runtime.config import Settings
from slides.reader import open_slide
from slides.tissue import build_patch_grid, segment_tissue
from train_da import adapt_encoder, da_loss
from train_dg import dg_loss, generalise_encoder
from training.batches import create_batches
from training.domains import Domain
from training.metrics import compute_metrics
from training.model import (
    PatchClassifier,
    build_model,
    get_trainable_parameters,
    get_trainable_state_dict,
)

pytestmark = pytest.mark.filterwarnings("ignore:.* has 2 blocks", "ignore:y_pred contains classes")


@pytest.fixture(scope="module")
def record_patch_run(patches, encoder, tmp_path_factory):
    def record_run(command):
        arguments = "--recipe paper --model", encoder, "--data", patches
        return record_command(tmp_path_factory.mktemp("run"), command, *arguments)

    return record_run


@pytest.fixture(scope="module")
def da_run(record_patch_run):
    """36 source and 24 target patches, so an epoch has 2 steps."""
    return record_patch_run("train_da.py --source A --target B")


@pytest.fixture(scope="module")
def dg_run(record_patch_run):
    """36 and 30 source patches, so an epoch has 1 step."""
    return record_patch_run("train_dg.py --source A C")


@pytest.fixture(scope="module")
def bag_table(tmp_path_factory):
    """Hospitals A to E, each with 3 bags of one class and 1 of the other. Bags have 8 rows."""
    directory = tmp_path_factory.mktemp("bags")
    rows = []
    generator = torch.Generator().manual_seed(0)
    for hospital, (index, label) in itertools.product("ABCDE", enumerate([0, 0, 0, 1])):
        bag = 5 + 3 * torch.randn(8, 6, generator=generator) + label
        save_file({"features": bag}, directory / f"{hospital}{index}.safetensors")
        rows.append([f"{hospital}{index}.safetensors", hospital, str(label)])
    return write_table(directory / "bags.csv", rows)


@pytest.fixture(scope="module")
def slide_run(bag_table, tmp_path_factory):
    command = "train_slide.py --source A --target B --data", bag_table
    return record_command(tmp_path_factory.mktemp("run"), *command)


@pytest.fixture
def study_args():
    with mock.patch("sys.argv", ["reproduce.py", "--pathorob"]):
        return parse_reproduce_args(None)


# ---- What the paper states -----------------------------------------------------------------------


def test_lmmd_equals_float64_loop():
    z_s, y_s, z_t, p_t = make_float64_lmmd_inputs()
    z = torch.cat([z_s, z_t]).tolist()
    n = len(z)
    D = {(i, j): math.dist(z[i], z[j]) ** 2 for i, j in itertools.product(range(n), repeat=2)}
    b = sum(D.values()) / (n * n - n)
    K = {pair: sum(math.exp(-D[pair] / (b * m)) for m in (0.25, 0.5, 1, 2, 4)) for pair in D}
    labels = y_s.tolist()
    terms = []
    for c in set(labels) & set(p_t.argmax(1).tolist()):
        w_s = [(y == c) / labels.count(c) for y in labels]
        w_t = (-p_t[:, c] / p_t[:, c].sum()).tolist()
        w = [*w_s, *w_t]
        terms.append(sum(w[i] * w[j] * K[i, j] for i, j in K))
    for backend in ("plain", "auto"):
        assert lmmd.lmmd(z_s, y_s, z_t, p_t, backend).item() == pytest.approx(np.mean(terms))


@pytest.mark.parametrize("K", [1, 3])
def test_eq1_equals_written_equation(K):
    z, y, g = make_loss_inputs(K + 1)
    z_t = z[K]
    p_t = g(z_t).softmax(1)
    L_ce = sum(compute_cross_entropy(g, z[k], y[k]) for k in range(K)) / K
    L_lmmd = sum(published_lmmd(z[k], y[k], z_t, p_t) for k in range(K)) / K
    loss, _, _ = da_loss(g, z[:K], y[:K], z_t, p_t, 0.7)
    assert compute_relative_error(loss, L_ce + 0.7 * L_lmmd) < 1e-12


@pytest.mark.parametrize("K", [2, 4])
def test_eq2_equals_written_equation(K):
    z, y, g = make_loss_inputs(K)
    P = [(a, b) for a, b in itertools.product(range(K), repeat=2) if a < b]
    L_ce = sum(compute_cross_entropy(g, z[k], y[k]) for k in range(K)) / K
    L_lmmd = sum(published_lmmd(z[a], y[a], z[b], F.one_hot(y[b])) for a, b in P) / len(P)
    loss, _, _ = dg_loss(g, z, y, 0.7)
    assert compute_relative_error(loss, L_ce + 0.7 * L_lmmd) < 1e-12


@pytest.mark.parametrize("schedule", ["ramp", "constant"])
@pytest.mark.parametrize("train_encoder", [adapt_encoder, generalise_encoder])
def test_training_loop_equals_timm_and_peft_loop(train_encoder, schedule, tmp_path):
    # The ramp is near 0 in six steps, so a large --lam is needed for LMMD to affect the weights.
    lam = 1000 if schedule == "ramp" else 1.5
    options = {"recipe": "paper", "epochs": 6, "batch_size": 12, "lam_schedule": schedule}
    pair = build_model_and_reference("cls", tmp_path, lam=lam, **options)
    encoder, _, reference, settings = pair
    pixels = pair.make_pixels(12)
    y = torch.arange(6) % 3
    samples = make_samples(range(12))
    for sample, tokens in zip(samples, encoder.compute_tokens(pixels)):
        encoder.token_cache.add_tokens(sample.file, tokens)
    has_target = train_encoder is adapt_encoder
    domains = [  # a batch is all of the data
        Domain(samples[:6], torch.randn(6, 48), y),
        Domain(samples[6:], torch.randn(6, 48), None if has_target else y),
    ]
    model = build_model(encoder, domains[:1], 3, settings)
    parameters = get_trainable_parameters(model)
    reference_parameters = get_trainable_parameters(reference)
    initial_values = [parameter.detach().clone() for parameter in parameters]
    for parameter, value in zip(reference_parameters, initial_values, strict=True):
        parameter.data.copy_(value)

    train_encoder(model.f, model.g, create_batches(model, domains, encoder, settings), settings)

    f, g = reference
    optimizer = torch.optim.AdamW([{"params": g.parameters()}, {"params": f.parameters()}])
    for step, learning_rates in enumerate(compute_cosine_schedule([1e-3, 1e-4], 6)):
        for group, learning_rate in zip(optimizer.param_groups, learning_rates):
            group["lr"] = learning_rate
        weight = lam * math.tanh(step / 2000) if schedule == "ramp" else lam
        z = f(encoder.model.normalise(pixels))
        if has_target:
            L_ce = F.cross_entropy(g(z[:6]), y)
            p = g(z[6:]).softmax(1)
        else:
            L_ce = F.cross_entropy(g(z), y.repeat(2))
            p = F.one_hot(y)
        optimizer.zero_grad()
        (L_ce + weight * published_lmmd(z[:6], y, z[6:], p)).backward()
        optimizer.step()
    for actual, expected, initial in zip(parameters, reference_parameters, initial_values):
        assert compute_relative_error(actual - initial, expected - initial) < 0.02


def test_pseudo_labels_equal_current_classifier_softmax(da_run):
    _, _, z_t, p_t = da_run.lmmd_calls[-1]  # the last learning rate is near 0, so g is final
    assert compute_relative_error(p_t, da_run.model.g(z_t).softmax(1)) < 1e-4
    assert p_t.std(0).min() > 1e-3


@torch.no_grad()
def test_encoder_equals_timm(encoder):
    reference = build_tiny_timm_model().eval()
    x = torch.randn(2, 3, 32, 32)
    reference.load_state_dict(load_file(encoder / "model.safetensors"))
    assert compute_relative_error(vit.load(encoder)(x), reference(x)) < 1e-5


def test_lora_has_rank_32_on_last_half_of_blocks(da_run, dg_run):
    for trace in (da_run, dg_run):
        weights = load_file(trace.directory / "adapter.safetensors")
        assert {name.split(".")[3] for name in weights if name.startswith("f.")} == {"2", "3"}
        assert {len(A) for name, A in weights.items() if name.endswith(".A")} == {32}


def test_classifier_is_one_linear_layer(da_run, dg_run):
    for trace in (da_run, dg_run):
        assert type(trace.model.g) is nn.Linear
        assert trace.model.g.weight.shape == (3, 48)


def test_training_has_50_epochs(da_run, dg_run):
    assert len(da_run.log) == len(dg_run.log) == 50


def test_batches_have_64_and_96_rows_equally_from_each_domain(da_run, dg_run):
    for trace, size in ((da_run, 64), (dg_run, 96)):
        assert {len(batch.x) for batch in trace.batches} == {size}
        assert {len(rows) for batch in trace.batches for rows in batch.rows} == {size // 2}


def test_learning_rates_follow_cosine_from_1e3_and_1e4(da_run, dg_run):
    for trace, step_count in ((da_run, 100), (dg_run, 50)):
        expected = compute_cosine_schedule([1e-3, 1e-4], step_count)
        np.testing.assert_allclose(trace.learning_rates, expected, rtol=1e-6)
        assert trace.optimizer.param_groups[0]["params"][0] is trace.model.g.weight


@pytest.mark.parametrize(
    "command", ["train_da.py --source A --target B", "train_dg.py --source A C"]
)
def test_lambda_is_one_and_a_half(command, record_patch_run):
    trace = record_patch_run(f"{command} --lam-schedule constant --epochs 2")
    assert "lambda 1.5," in trace.stdout
    for entry in trace.log:
        assert entry["lam"] == 1.5
        assert entry["lmmd"] > 0
        assert entry["loss"] == pytest.approx(entry["ce"] + 1.5 * entry["lmmd"])


def test_target_labels_shuffled_or_removed_give_identical_weights(
    patches, fast_training_args, tmp_path
):
    rows = read_table(patches / "patches.csv")
    source = [row for row in rows if row["hospital"] == "A"]
    source_rows = [[patches / row["path"], "A", row["label"]] for row in source]
    target = [row for row in rows if row["hospital"] == "B"]
    labels = [row["label"] for row in target]
    variants = {"true": labels, "shuffled": random.Random(0).sample(labels, 24), "none": [""] * 24}
    for name, variant in variants.items():
        target_rows = [[patches / row["path"], "B", label] for row, label in zip(target, variant)]
        table = write_table(tmp_path / f"{name}.csv", source_rows + target_rows)
        command = "train_da.py --source A --target B --recipe paper --data", table
        run_script(*command, *fast_training_args, "--out", tmp_path / name)
        assert have_same_weights(tmp_path / "true", tmp_path / name)


def test_original_pfm_is_linear_probe_on_frozen_encoder(patches, encoder, tmp_path):
    command = "train_da.py --source A --target B --recipe paper --adapter none --device cpu"
    run_script(command, "--model", encoder, "--data", patches, "--out", tmp_path)
    assert set(load_file(tmp_path / "adapter.safetensors")) == {"g.weight", "g.bias"}
    assert read_json(tmp_path / "metrics.json")["hospitals"]["B"]["changed"] == 0


def test_head_replaces_lora_and_reads_frozen_embeddings(record_patch_run):
    trace = record_patch_run("train_da.py --source A --target B --adapter head --epochs 1")
    assert isinstance(trace.model.f, ProjectionHead)
    assert trace.batches[0].x.shape == (64, 48)
    assert trace.model.f.fc2.weight.any()


def test_abmil_equals_gated_attention_of_ilse_et_al():
    model = randomise_parameters(ABMIL(7, 3)).double()
    bag = torch.randn(5, 7).double()
    f = model.f
    h = [f.embed(row) for row in bag]
    e = torch.cat([(f.w.weight @ (f.V(h_k).tanh() * f.U(h_k).sigmoid())).exp() for h_k in h])
    logits, attention = model(bag)
    assert torch.allclose(attention, e / e.sum())
    assert torch.allclose(logits, model.g(sum(a * h_k for a, h_k in zip(e / e.sum(), h))))
    assert torch.allclose(logits, model(bag.flip(0))[0])


def test_abmil_trains_30_epochs_on_cosine_from_1e4(slide_run):
    assert len(slide_run.log) == 30
    expected = compute_cosine_schedule([1e-4, 1e-4], 30 * 4)
    np.testing.assert_allclose(slide_run.learning_rates, expected, rtol=1e-6)


def test_patch_grid_covers_tissue_alone(tmp_path):
    image = Image.new("RGB", (1024, 1024), BACKGROUND_COLOUR)
    image.paste(make_tissue_image(512), (256, 512))
    slide = open_slide(write_tiff(tmp_path / "slide.tiff", [image], 0.5))
    grid = build_patch_grid(slide, vit.PRESETS["uni"].spec.microns)
    assert grid.side == 256
    assert grid.coords.tolist() == [[256, 512], [512, 512], [256, 768], [512, 768]]


@pytest.mark.parametrize("method", ["reinhard", "macenko"])
def test_stain_normalisation_equals_torchstain(method):
    reference, image = make_stained_images()
    oracle = getattr(torchstain.normalizers, f"{method.title()}Normalizer")(backend="torch")
    oracle.fit(reference.float())
    expected = oracle.normalize(image.float())
    if method == "macenko":
        expected, _, _ = expected  # it also returns the two stains
    actual = stain.METHODS[method](image[None], reference)[0].permute(1, 2, 0)
    assert (actual.int() - expected.int()).abs().max() <= 2


@pytest.mark.parametrize("class_count, present_count", [(2, 2), (3, 3), (5, 3)])
@pytest.mark.parametrize("seed", range(3))
def test_metrics_equal_scikit_learn(class_count, present_count, seed):
    torch.manual_seed(seed)
    y = torch.randint(-1, present_count, (80,))
    p = torch.randint(3, (80, class_count)).double().softmax(1)  # with many ties
    actual = compute_metrics(y, p)
    is_labelled = y >= 0
    y = y[is_labelled]
    p = p[is_labelled]
    areas = [sklearn_metrics.roc_auc_score(y == c, p[:, c]) for c in range(present_count)]
    expected = {
        "balanced_accuracy": sklearn_metrics.balanced_accuracy_score(y, p.argmax(1)),
        "macro_f1": sklearn_metrics.f1_score(y, p.argmax(1), average="macro"),
        "auroc": np.mean(areas),
        "log_loss": sklearn_metrics.log_loss(
            y, p, sample_weight=1 / y.bincount()[y], labels=range(class_count)
        ),
    }
    assert {key: actual[key] for key in expected} == pytest.approx(expected)
    confusion = sklearn_metrics.confusion_matrix(y, p.argmax(1), labels=range(class_count))
    assert actual["confusion"] == confusion.tolist()


@pytest.mark.parametrize("k", [1, 5, 100])
@pytest.mark.parametrize("seed", range(3))
def test_robustness_index_equals_brute_force(k, seed):
    rng = np.random.default_rng(seed)
    z = rng.normal(size=(12, 4))[rng.integers(12, size=60)]  # rows repeat, so neighbours tie
    y = rng.integers(3, size=60)
    hospital = rng.integers(3, size=60)
    y[(hospital == 0) & (y == 2)] = 1  # an absent class
    slide = 10 * hospital + rng.integers(4, size=60)
    directions = z / np.linalg.norm(z, axis=1, keepdims=True)
    distances = ((directions[:, None] - directions) ** 2).sum(2)
    SO = OS = 0
    for classes, hospitals in itertools.product(itertools.combinations(range(3), 2), repeat=2):
        group = [i for i in range(60) if y[i] in classes and hospital[i] in hospitals]
        if len({(y[i], hospital[i]) for i in group}) < 4:
            continue
        for i in group:
            candidates = [j for j in group if slide[j] != slide[i]]
            for j in sorted(candidates, key=lambda j: distances[i, j])[:k]:
                SO += y[i] == y[j] and hospital[i] != hospital[j]
                OS += y[i] != y[j] and hospital[i] == hospital[j]
    actual = invariance.compute_robustness_index(*map(torch.tensor, (z, y, hospital, slide)), k)
    assert actual == pytest.approx(SO / (SO + OS))


def test_inertia_ratio_equals_worked_example():
    z = torch.tensor([[0.0, 0], [0, 1], [3, 0], [3, 1]])  # classes are 3 apart, and hospitals 1
    y = torch.tensor([0, 0, 1, 1])
    hospital = torch.tensor([0, 1, 0, 1])
    assert invariance.compute_inertia_ratio(z, y, hospital) == pytest.approx(1 / 9)


def test_study_has_30_pairs_and_15_combinations(study_args):
    for protocol, expected_count in (("da", 30), ("dg", 15), ("multi-source", 6)):
        jobs = protocols.list_jobs(protocol, ["lmmd"], "abcdef", 2, [0], study_args.dg_sources)
        assert len(set(jobs)) == expected_count
        assert not any(set(job.sources) & set(job.targets) for job in jobs)
        if protocol == "dg":
            assert {len(job.sources) for job in jobs} == {4}


def test_study_samples_300_patches_balanced_or_70_30(study_args):
    labels = ["a", "b", "b"] * 400
    samples = [data.Sample(str(i), str(i), "A", label) for i, label in enumerate(labels)]
    for protocol, expected in (("da", {"a": 150, "b": 150}), ("unbalanced", {"a": 90, "b": 210})):
        job = protocols.list_jobs(protocol, ["lmmd"], "AB", 2, [0], 4)[0]
        drawn = protocols.draw_samples(samples, study_args.patches, 0, "a", job.ratio)
        assert Counter(sample.label for sample in set(drawn)) == expected


def test_wilcoxon_test_is_one_sided():
    gains = [1.0, 2.5, -0.5, 4.0, 3.0, 0.7]
    assert compute_p_value(gains) == wilcoxon(gains, alternative="greater").pvalue == 2 / 64
    assert compute_p_value([0.0, 0.0]) == 1


# ---- What the paper leaves open ------------------------------------------------------------------


def test_ramp_equals_deepda_default(da_run, dg_run):
    for step in (0, 1, 500, 1000, 5000):
        assert lmmd.compute_ramp(step) == pytest.approx(compute_deepda_ramp(step))
    for trace in (da_run, dg_run):
        lambdas = 1.5 * np.array([compute_deepda_ramp(i) for i in range(len(trace.batches))])
        logged = [entry["lam"] for entry in trace.log]
        assert logged == pytest.approx(lambdas.reshape(50, -1).mean(1))
        assert f"lambda ramped from 0 to {lambdas[-1]:.3g}" in trace.stdout
    last = dg_run.log[-1]  # an epoch of one step
    assert last["loss"] == pytest.approx(last["ce"] + last["lam"] * last["lmmd"])


@pytest.mark.parametrize("backend", ["plain", "auto"])
def test_lmmd_bandwidth_and_pseudo_labels_have_no_gradient(backend):
    z_s, y_s, z_t, p_t = make_float64_lmmd_inputs()
    loss = lmmd.lmmd(z_s, y_s, z_t, p_t, backend)
    *actual, label_gradient = torch.autograd.grad(loss, (z_s, z_t, p_t), allow_unused=True)
    expected = torch.autograd.grad(published_lmmd(z_s, y_s, z_t, p_t), (z_s, z_t))
    assert label_gradient is None
    assert max(map(compute_relative_error, actual, expected)) < 1e-9


@pytest.mark.parametrize(
    "command, expected",
    [("train_da.py --source A B --target C", [21] * 3), ("train_dg.py --source A B C D", [24] * 4)],
)
def test_batch_size_is_total_over_domains(command, expected, bag_table, tmp_path):
    trace = record_command(tmp_path, command, "--recipe paper --epochs 1 --data", bag_table)
    assert [len(rows) for rows in trace.batches[0].rows] == expected


def test_epoch_covers_largest_domain(da_run):
    assert len(da_run.batches) == 50 * math.ceil(36 / 32)
    source_rows = torch.cat([batch.rows[0] for batch in da_run.batches[:2]])
    assert set(source_rows.tolist()) == set(range(36))


def test_source_batches_are_class_balanced():
    y = torch.tensor([0] * 40 + [1] * 2 + [2] * 6)
    source = make_domain(torch.arange(48)[:, None], y)  # an embedding identifies its row
    target = make_domain(torch.arange(100, 105)[:, None])
    model = PatchClassifier(ProjectionHead(1), nn.Linear(1, 3))
    settings = Settings(epochs=2, batch_size=12)
    batches = create_batches(model, [source, target], StubEncoder(d=1), settings)
    source_rows = []
    target_rows = []
    for batch in batches.iterate_batches(optimizer=None, scheduler=None):
        batches.logger.log_metrics(loss=0.0)
        x_s, x_t = batch.x.flatten().split(6)
        source_rows += x_s.tolist()
        target_rows += (x_t - 100).tolist()
        assert batch.y[0].bincount().tolist() == [2, 2, 2]
        assert torch.equal(y[x_s], batch.y[0])
        assert torch.equal(x_t, 100 + batch.rows[1])
    assert len(source_rows) == len(target_rows) == 2 * 8 * 6
    expected_indices = [sorted(set(source_rows)), sorted(set(target_rows))]
    assert batches.sampler.list_sampled_indices() == expected_indices


def test_patches_are_not_augmented(da_run):
    first_inputs = {}
    for batch in da_run.batches:
        for row, x in zip(batch.rows[0].tolist(), batch.x):
            assert torch.equal(first_inputs.setdefault(row, x), x)


def test_saved_model_is_last_epoch(da_run):
    z_s, _, _, _ = da_run.lmmd_calls[-1]
    saved = load_file(da_run.directory / "adapter.safetensors")
    for name, tensor in get_trainable_state_dict(da_run.model).items():
        assert torch.equal(saved[name], tensor)
    assert compute_relative_error(da_run.model.f(da_run.batches[-1].x[:32]), z_s) < 1e-4


def test_optimiser_is_adamw_with_weight_decay_001(da_run, dg_run):
    for trace in (da_run, dg_run):
        assert type(trace.optimizer) is torch.optim.AdamW
        for group in trace.optimizer.param_groups:
            assert (group["weight_decay"], group["betas"]) == (0.01, (0.9, 0.999))


@torch.no_grad()
def test_lora_adapts_attention_with_unit_scale_and_no_dropout(da_run):
    modules = da_run.model.named_modules()
    layers = {name: module for name, module in modules if isinstance(module, lora.LoRA)}
    assert {name.split(".", 4)[4] for name in layers} == {"attn.qkv", "attn.proj"}
    x = torch.randn(5, 48)
    for layer in layers.values():
        expected_update = x @ (layer.B @ layer.A).T
        assert compute_relative_error(layer.train()(x) - layer.base(x), expected_update) < 1e-2


def test_classifier_starts_at_zero(da_run, dg_run):
    for trace in (da_run, dg_run):
        assert not trace.initial_state["g.weight"].any()
        assert not trace.initial_state["g.bias"].any()


def test_probe_equals_shrunk_discriminant_of_scikit_learn():
    y = torch.arange(3).repeat_interleave(torch.tensor([40, 90, 20]))
    z = torch.randn(150, 16) * torch.linspace(1, 2, 16) + 2 * F.one_hot(y, 16) + 3
    S = np.mean([np.cov(z[y == c].T.double(), bias=True) for c in range(3)], 0)

    class RidgeCovariance:
        def fit(self, x):
            ridge = np.trace(S @ S) / np.trace(S)
            self.covariance_ = np.cov(x.T, bias=True) + ridge * np.eye(16)

    options = {"priors": np.ones(3) / 3, "covariance_estimator": RidgeCovariance()}
    oracle = LinearDiscriminantAnalysis("lsqr", **options).fit(z.double(), y)
    expected = normalise_logits(oracle.decision_function(z))
    assert torch.allclose(normalise_logits(fit_probe([z], [y], 3)(z)), expected, atol=1e-5)


def test_head_is_residual_mlp_at_classifier_learning_rate(bag_table, tmp_path):
    command = "train_da.py --source A --target B --recipe paper --epochs 3 --data", bag_table
    trace = record_command(tmp_path, *command)
    assert trace.learning_rates[0] == [1e-3, 1e-3]
    assert not trace.initial_state["f.fc2.weight"].any()
    z = read_hospital_features(bag_table, "A")
    u = (z - z.mean(0)) / z.var(0, correction=0).mean().sqrt()
    f = trace.model.f
    assert compute_relative_error(f(z) - u, f.fc2(F.gelu(f.fc1(u)))) < 1e-2


def test_abmil_has_stated_sizes_optimiser_and_sampling(slide_run, bag_table):
    f = slide_run.model.f
    assert (f.embed[0].out_features, f.V.out_features, f.embed[2].p) == (512, 256, 0.25)
    z = read_hospital_features(bag_table, "A")
    assert ((z - f.mean) / f.scale).square().mean().item() == pytest.approx(1, abs=1e-4)
    assert not slide_run.initial_state["g.weight"].any()
    assert {group["weight_decay"] for group in slide_run.optimizer.param_groups} == {0}
    assert {batch.x.shape for batch in slide_run.batches} == {(8, 6)}
    assert Counter(int(batch.y[0]) for batch in slide_run.batches) == {0: 60, 1: 60}


def test_tissue_mask_keeps_stain_and_excludes_ink():
    image = Image.new("RGB", (256, 256), BACKGROUND_COLOUR)
    image.paste(make_tissue_image(96), (16, 16))
    ImageDraw.Draw(image).rectangle((160, 160, 220, 220), fill=(30, 120, 70))
    mask = segment_tissue(np.asarray(image))
    assert mask[20:108, 20:108].mean() > 0.95
    assert not mask[128:].any()


def test_stain_reference_is_nearest_median_colour():
    image = make_stained_images()[0]
    images = torch.stack([(image * gain).byte() for gain in (0.5, 1.0, 0.9, 0.55, 0.95)])
    assert torch.equal(stain.select_reference(images), images[2])


def test_robustness_index_uses_61_neighbours(study_args):
    assert study_args.neighbours == 61


def test_inertia_ratio_uses_adapted_pair_alone():
    cells = list(itertools.product("xy", "ABC"))
    samples = [data.Sample("", label + hospital, hospital, label) for label, hospital in cells]
    z = torch.tensor([[0.0, 0], [0, 1], [50, 50], [3, 0], [3, 1], [-50, 9]])
    result = invariance.measure_invariance(z, samples, pair=("A", "B"), k=1)
    assert result["inertia_ratio"] == pytest.approx(1 / 9)


def test_unbalanced_protocol_makes_each_class_rare_for_each_target():
    jobs = protocols.list_jobs("unbalanced", ["lmmd"], "ABC", 2, [0], 4)
    assert len({(job.targets, job.rare) for job in jobs}) == 6


# ---- Optimisations that leave the gradient unchanged ---------------------------------------------


def test_token_cache_runs_first_half_once_per_patch(encoder, patches):
    settings = Settings(str(encoder), device="cpu", precision="fp32")
    cached_encoder = load_embedding_source(None, settings)
    model = cached_encoder.model
    samples = make_samples(patches.glob("A/normal/*"))
    with mock.patch.object(model, "first_half", wraps=model.first_half) as spy:
        (first,) = cached_encoder.iterate_tokens([samples])
        (second,) = cached_encoder.iterate_tokens([samples[::-1]])
    assert sum(len(call.args[0]) for call in spy.call_args_list) == 12
    assert torch.equal(first, second.flip(0))


def test_single_query_block_equals_full_block(encoder):
    block = vit.load(encoder).blocks[-1]
    x = torch.randn(3, 17, 48, requires_grad=True)
    upstream = torch.randn(3, 1, 48)
    actual = block(x, only_class_token=True)
    expected = block(x)[:, :1]
    gradients = [torch.autograd.grad(y, x, upstream)[0] for y in (actual, expected)]
    assert compute_relative_error(actual, expected) < 1e-5
    assert compute_relative_error(*gradients) < 1e-5


def test_fast_lora_equals_plain_lora():
    plain = lora.LoRA(nn.Linear(7, 11).double(), 3)
    fast = lora.FastLoRA(plain.base, 3)
    plain.B.data.normal_()
    fast.load_state_dict(plain.state_dict())
    x = torch.randn(2, 5, 7).double().requires_grad_()
    upstream = torch.randn(2, 5, 11).double()
    results = []
    for layer in (fast, plain):
        with lora.cache_merged_weights(layer):
            y = layer(x)
        results.append([y, *torch.autograd.grad(y, (x, layer.A, layer.B), upstream)])
    assert max(map(compute_relative_error, *results)) < 1e-12


def test_recomputed_chunks_give_gradient_of_timm_and_peft(tmp_path):
    pair = build_model_and_reference("cls", tmp_path, activation_gb=0)
    encoder, model, reference, _ = pair
    pixels = pair.make_pixels(12)
    y = torch.arange(6) % 3
    z_s, z_t = model.f(encoder.compute_tokens(pixels)).chunk(2)
    loss, _, _ = da_loss(model.g, [z_s], [y], z_t, model.g(z_t).softmax(1), 1.5)
    loss.backward()
    compute_reference_da_loss(reference, encoder.model.normalise(pixels), y).backward()
    assert (model.f.plan.chunk_size, model.f.plan.stored_chunk_count) == (1, 1)
    assert pair.compute_max_gradient_error() < 2e-4


def test_frozen_linear_equals_torch_linear():
    x = torch.randn(3, 5, 32, requires_grad=True)
    W = torch.randn(16, 32)
    bias = torch.randn(16)
    actual = vit.linear(x, W, bias)
    expected = F.linear(x, W, bias)
    gradients = [torch.autograd.grad(y.square().sum(), x)[0] for y in (actual, expected)]
    assert compute_relative_error(actual, expected) < 1e-6
    assert compute_relative_error(*gradients) < 1e-6
