"""A checkpoint in transformers' layout, in a folder or on the hub, whose tensors we read."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors
import torch
from transformers import (
    AutoConfig,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)
from transformers.utils import cached_file

from anodize.errors import InputError
from anodize.llm.checkpoints.checkpoint import Checkpoint, Tensors
from anodize.llm.tokenizer import read_tokenizer

# For each kind of file, the usual name of a single one. Shards have an index beside that name.
_NAMES = {".safetensors": "model.safetensors", ".bin": "pytorch_model.bin"}
_LARGEST_HEADER = 100_000_000


def settings_of(name: str) -> dict[str, Any]:
    """config.json as it is, or nothing for a path that has none."""
    if Path(name).exists() and not Path(name, "config.json").is_file():
        return {}
    return PreTrainedConfig.get_config_dict(name)[0]


def is_from_mlx(name: str) -> bool:
    """MLX marks its files, and changes some models' tensors even where it does not quantize."""
    for file in sorted(Path(name).glob("model*.safetensors"))[:1]:
        with suppress(ValueError, OSError):
            return _header(file)[0].get("__metadata__", {}).get("format") == "mlx"
    return False


def read_safetensors(file: Path) -> tuple[Tensors, dict[str, str]]:
    """The tensors, which are mapped from the file, and its metadata."""
    header, start = _header(file)
    metadata, size = header.pop("__metadata__", None) or {}, file.stat().st_size
    ends = sorted((start + entry["data_offsets"][1], key) for key, entry in header.items())
    for end, key in ends:
        if end > size:
            raise InputError(
                f"{file} is cut short: the tensor {key} ends at byte {end:,}, and the file has "
                f"{size:,}"
            )
    with safetensors.safe_open(file, "pt") as opened:
        return {key: opened.get_tensor(key) for key in header}, metadata


def _header(file: Path) -> tuple[dict[str, Any], int]:
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        try:
            return json.loads(stream.read(min(length, _LARGEST_HEADER))), 8 + length
        except ValueError as error:
            raise InputError(f"{file} is cut short or damaged within its header") from error


class FolderCheckpoint(Checkpoint):
    def __init__(self, name: str, settings: dict[str, Any]) -> None:
        super().__init__(name)
        self.settings = settings
        self.metadata: dict[str, str] = {}

    def config(self) -> PreTrainedConfig:
        config = AutoConfig.from_pretrained(self.name, trust_remote_code=False)
        for each in (config, config.get_text_config()):
            vars(each).pop("quantization_config", None)
            vars(each).pop("quantization", None)
        return config

    def tokenizer(self) -> PreTrainedTokenizerBase:
        return read_tokenizer(self.name)

    def generation_config(self) -> GenerationConfig:
        if self._file("generation_config.json"):
            return GenerationConfig.from_pretrained(self.name)
        return GenerationConfig.from_model_config(FolderCheckpoint.config(self))

    def read(self) -> Tensors:
        tensors: Tensors = {}
        for file in self._files():
            if file.suffix == ".bin":
                tensors |= torch.load(file, map_location="cpu", weights_only=True, mmap=True)
            else:
                found, metadata = read_safetensors(file)
                tensors |= found
                self.metadata |= metadata
        return tensors

    @contextmanager
    def reading(self, key: str) -> Iterator[None]:
        """Around the work on one matrix's parts."""
        try:
            yield
        except KeyError as error:
            raise InputError(f"{self.name} lacks the tensor {error.args[0]}") from error
        except (ValueError, RuntimeError, IndexError, ZeroDivisionError) as error:
            raise InputError(
                f"the parts of the tensor {key} of {self.name} do not fit together: {error}"
            ) from error

    def _files(self) -> list[Path]:
        for single in _NAMES.values():
            if file := self._file(single):
                return [file]
            if index := self._file(f"{single}.index.json"):
                names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
                files = [self._file(name) for name in names]
                if None in files:
                    raise InputError(f"{self.name} lacks the file {names[files.index(None)]}")
                return [file for file in files if file]
        # Older GPTQ checkpoints have one file, under a name of their own.
        if Path(self.name).is_dir():
            names = [file.name for file in Path(self.name).iterdir()]
        else:
            names = huggingface_hub.list_repo_files(self.name)
        names = [name for name in names if name.endswith(".safetensors")]
        if len(names) != 1 or not (file := self._file(names[0])):
            raise InputError(f"{self.name} has no model.safetensors")
        return [file]

    def _file(self, name: str) -> Path | None:
        found = cached_file(self.name, name, _raise_exceptions_for_missing_entries=False)
        return None if found is None else Path(found)
