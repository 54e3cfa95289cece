"""Hands the native build to python/moefuse/_build. Everything else about the package is in pyproject.toml."""

import importlib.util
import shutil
import sys
from pathlib import Path
from types import ModuleType

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent
# Not setuptools' own folder for objects, which is a new one for every editable install.
BUILD_DIR = ROOT / "build" / "native"


def load_builder() -> ModuleType:
    """Loads moefuse._build without moefuse, whose import needs PyTorch."""
    spec = importlib.util.spec_from_file_location("moefuse_build", ROOT / "python/moefuse/_build/__init__.py")
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


builder = load_builder()


class BuildWithNinja(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        # The library holds no Python, so its name carries no Python version.
        path = Path(super().get_ext_filename(fullname))
        return str(path.with_name(builder.LIBRARY) if fullname.endswith("libmoefuse") else path)

    def build_extensions(self) -> None:
        try:
            builder.build(builder.Recipe.from_environment(ROOT / "csrc"), BUILD_DIR)
        except builder.BuildError as error:
            raise SystemExit(f"moefuse: error: {error}") from None
        for extension in self.extensions:
            destination = Path(self.get_ext_fullpath(extension.name))
            self.mkpath(str(destination.parent))
            self.copy_file(str(BUILD_DIR / destination.name), str(destination))


class IncludeSources(build_py):
    """moefuse.jit builds from a copy of csrc inside the package."""

    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            destination = Path(self.build_lib, "moefuse", "csrc")
            shutil.rmtree(destination, ignore_errors=True)  # A source left by an earlier build would be compiled too.
            shutil.copytree(ROOT / "csrc", destination)


setup(
    ext_modules=[Extension("moefuse.libmoefuse", sources=[]), Extension("moefuse._native", sources=[])],
    cmdclass={"build_ext": BuildWithNinja, "build_py": IncludeSources},
    # setuptools' copy is skipped when the destination looks as new, which a library from another build may.
    options={"build_ext": {"force": True}},
)
