"""The folder that `prepare` writes and `measure` reads. It needs only Python, PyTorch and rich."""

import gzip
import os
import pickle
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

IS_SIMULATED = sys.platform != "darwin"
NATIVE = "native"
KERNELS = "kernels.zip"
MANIFEST = "manifest"


@dataclass
class Manifest:
    smoke: bool
    executor: str  # the simulator's
    cases: list[str]
    mlx_sources: dict[str, str]
    jobs: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)  # of the cases that did not compile


def save(folder: Path, name: str, contents: object) -> None:
    with gzip.open(folder / f"{name}.pickle.gz", "wb", compresslevel=4) as file:
        pickle.dump(contents, file)


def load(folder: Path, name: str) -> Any:
    with gzip.open(folder / f"{name}.pickle.gz") as file:
        return pickle.load(file)


def use_simulator(executor: str, kernel_cache: Path) -> None:
    """For the devices that this process and its children open from now on."""
    os.environ["ANODIZE_SIMULATOR_EXECUTOR"] = executor
    os.environ["ANODIZE_SIMULATOR_CACHE"] = str(kernel_cache.resolve())
    # The tests lint our kernels, and MLX's are not ours to judge.
    os.environ["ANODIZE_SIMULATOR_LINT"] = "off"
