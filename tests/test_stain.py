"""Reinhard and Macenko stain normalisation. The oracle is torchstain."""

import numpy as np
import pytest
import torch
import torchstain
from helpers import SHARED, needs_data
from PIL import Image

from inputs import demo
from paper import stain

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


def convert_to_tensor(image):
    return torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1)


def make_simulated_images():
    rng = np.random.default_rng(0)
    return torch.stack(
        [convert_to_tensor(demo.simulate_patch(style, 1, rng)) for style in demo.HOSPITALS]
    )


def load_real_images():
    paths = sorted(SHARED.glob("colon/*/*/*"))[::40]
    return torch.stack([convert_to_tensor(Image.open(path)) for path in paths])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", stain.METHODS)
@pytest.mark.parametrize(
    "get_images", [make_simulated_images, pytest.param(load_real_images, marks=needs_data)]
)
def test_stain_normalisation_with_tissue_is_within_two_grey_levels_of_torchstain(
    device, method, get_images
):
    images = get_images()
    oracle = getattr(torchstain.normalizers, f"{method.title()}Normalizer")(backend="torch")
    oracle.fit(images[0].float())
    normalised = stain.METHODS[method](images.to(device), images[0]).cpu()
    for image, actual in zip(images, normalised, strict=True):
        expected = oracle.normalize(image.float())
        if method == "macenko":
            expected = expected[0]  # torchstain also returns an image for each stain
        assert (actual.permute(1, 2, 0).int() - expected.int()).abs().max() <= 2


@pytest.mark.parametrize("normalise", stain.METHODS.values())
def test_stain_normalisation_with_blank_images_changes_only_the_others(normalise):
    images = make_simulated_images()
    batch = images.clone()
    batch[1] = 255
    batch[2] = 0
    batch[3] = 128
    batch[4] = torch.randint(236, 246, images[0].shape)
    result = normalise(batch, images[0])
    assert torch.equal(result[1:5], batch[1:5])
    assert not torch.equal(result[5], images[5])
    assert (result[5].int() - normalise(images[5:], images[0])[0]).abs().max() <= 1


@pytest.mark.parametrize("normalise", stain.METHODS.values())
def test_stain_normalisation_with_blank_reference_raises(normalise):
    images = make_simulated_images()
    with pytest.raises(ValueError, match="too little tissue"):
        normalise(images, torch.full_like(images[0], 255))


@needs_data
@pytest.mark.parametrize("normalise", stain.METHODS.values())
@pytest.mark.parametrize("name", ["almost-white-1.png", "no-tissue.png"])
def test_stain_normalisation_with_real_background_returns_it_unchanged(normalise, name):
    background = convert_to_tensor(Image.open(SHARED / "tiles" / name))[None]
    assert torch.equal(normalise(background, make_simulated_images()[0]), background)
