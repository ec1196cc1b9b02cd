"""Builds the wheel, and is not in it."""

from setuptools.command.build_py import build_py

# lmmd.py is installed at the top level, so it is not also installed inside the package.
EXCLUDED_MODULES = (("pfm_lmmd", "lmmd"), ("pfm_lmmd.runtime", "wheel"))


class BuildPy(build_py):
    def build_module(self, module: str, module_file: str, package: str) -> None:  # type: ignore[override]
        if (package, module) not in EXCLUDED_MODULES:
            super().build_module(module, module_file, package)
