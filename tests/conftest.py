import os

# A mirror may set a timeout of years, which overflows in the hub's client. It is read on import.
os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(86400, int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 10))))

import numpy as np
import pytest
import torch
from helpers import make_patch_image, run_script, write_encoder, write_table
from huggingface_hub import hf_hub_download


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    """The directory of a tiny random ViT."""
    return write_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="session")
def patches(tmp_path_factory):
    """Hospitals A, B and C of different sizes, with three classes: directories, and patches.csv."""
    root = tmp_path_factory.mktemp("patches")
    rng = np.random.default_rng(0)
    rows = []
    for hospital, count, tint in (("A", 12, 0), ("B", 8, 12), ("C", 10, -12)):
        for label, name in enumerate(("normal", "stroma", "tumour")):
            (root / hospital / name).mkdir(parents=True)
            for index in range(count):
                path = f"{hospital}/{name}/{index}.png"
                make_patch_image(rng, label, tint).save(root / path)
                rows.append([path, hospital, name, f"{hospital}{name}{index % 4}"])
    write_table(root / "patches.csv", rows, ("path", "hospital", "label", "slide"))
    return root


@pytest.fixture(scope="session")
def fast_training_args(encoder):
    return "--model", encoder, "--epochs 2 --batch-size 12 --rank 4 --device cpu --precision fp32"


@pytest.fixture(scope="session")
def trained_run_directory(patches, fast_training_args, tmp_path_factory):
    """A finished adaptation from A to B."""
    directory = tmp_path_factory.mktemp("trained")
    command = "train_da.py --source A --target B --data", patches, *fast_training_args
    run_script(*command, "--out", directory)
    return directory


@pytest.fixture(scope="session")
def require_hub():
    try:
        hf_hub_download("timm/vit_small_patch16_224.dino", "model.safetensors")
    except OSError:
        pytest.skip("needs the Hugging Face hub")
