"""The wheel and the editable installation."""

import importlib.metadata
import shutil
import zipfile

import pytest
from helpers import ROOT, read_directory, run_python, split_arguments

pytestmark = pytest.mark.slow

SUBPACKAGES = "encoders inference inputs paper robust runtime slides storage training".split()


@pytest.fixture(scope="module")
def site_packages(tmp_path_factory):
    """A directory with the wheel, unpacked as pip would."""
    directory = tmp_path_factory.mktemp("wheel")
    ignore = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info")
    source = shutil.copytree(ROOT, directory / "source", ignore=ignore)
    run_python("-m", "build", "--wheel", "--no-isolation", "--outdir", directory, source)
    (wheel_path,) = directory.glob("*.whl")
    with zipfile.ZipFile(wheel_path) as wheel:
        wheel.extractall(directory / "site-packages")
    return directory / "site-packages"


def test_wheel_holds_each_module_once_and_only_lmmd_at_top_level(site_packages):
    source_paths = list(ROOT.glob("*.py"))
    for subpackage in SUBPACKAGES:
        source_paths += ROOT.glob(f"{subpackage}/*.py")
    expected = {f"pfm_lmmd/{path.relative_to(ROOT).as_posix()}" for path in source_paths}
    expected.remove("pfm_lmmd/runtime/wheel.py")
    expected.remove("pfm_lmmd/lmmd.py")
    expected.add("lmmd.py")
    assert {name for name in read_directory(site_packages) if ".dist-info" not in name} == expected


def test_wheel_declares_launcher_as_entry_point(site_packages):
    (entry_points,) = site_packages.glob("*.dist-info/entry_points.txt")
    assert "pfm-lmmd = pfm_lmmd.cli:main" in entry_points.read_text()


def test_wheel_leaf_modules_import_from_package(site_packages, encoder, tmp_path):
    lines = [
        "import lmmd",
        "from pfm_lmmd import abmil, data, lora, vit",
        "from pfm_lmmd.paper import stain",
        "from pfm_lmmd.robust import RobustAdapter",
        "X = [[index % 2 + index / 100] for index in range(20)]",
        "assert RobustAdapter(steps=2).fit(X, list('ab' * 10), X).predict(X)[1] == 'b'",
        "print(vit.__file__)",
        f"print(vit.load({str(encoder)!r}).d)",
    ]
    env = {"PYTHONPATH": str(site_packages)}
    stdout = run_python("-B", "-c", "\n".join(lines), cwd=tmp_path, env=env)
    assert stdout.splitlines() == [str(site_packages / "pfm_lmmd/vit.py"), "48"]


def test_wheel_launcher_beside_users_data_module_trains(
    site_packages, patches, fast_training_args, tmp_path
):
    (tmp_path / "data.py").write_text("raise SystemExit(1)")
    command = ("train_da --source A --target B --out run --data", patches, *fast_training_args)
    program = "from pfm_lmmd.cli import main\nmain()"
    env = {"PYTHONPATH": str(site_packages)}
    stdout = run_python("-B", "-c", program, *split_arguments(command), cwd=tmp_path, env=env)
    assert "Saved in run" in stdout


def test_editable_install_provides_package(tmp_path):
    try:
        importlib.metadata.distribution("pfm-lmmd")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs pip install -e .")
    program = "from pfm_lmmd import cli\nprint(cli.SCRIPTS)"
    assert "train_da" in run_python("-c", program, cwd=tmp_path)
