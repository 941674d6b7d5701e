"""Finds the environment's PyTorch without importing it, which would take seconds."""

import importlib.util
import runpy
from pathlib import Path
from typing import NamedTuple


class PyTorch(NamedTuple):
    folder: Path
    version: str  # as in "2.11.0+cu130"
    cuda: str  # as in "13.0", or empty

    @classmethod
    def at(cls, folder: Path) -> "PyTorch":
        values = runpy.run_path(str(folder / "version.py"))
        return cls(folder, values["__version__"], values.get("cuda") or "")

    @property
    def release(self) -> str:
        """As in "2.11". LibTorch's ABI changes from one release to the next."""
        return ".".join(self.version.split(".")[:2])

    def library_folders(self) -> list[Path]:
        return [self.folder / "lib", *sorted(self.folder.parent.glob("nvidia/*/lib"))]


def find() -> PyTorch | None:
    spec = importlib.util.find_spec("torch")
    return PyTorch.at(Path(spec.origin).parent) if spec and spec.origin else None


if __name__ == "__main__":
    print(found.folder if (found := find()) else "")
