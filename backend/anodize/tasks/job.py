"""One export's settings, and the steps that every task's exporter shares."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from executorch.exir import EdgeCompileConfig
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from anodize.errors import InputError, blaming_input
from anodize.llm import tokenizer as stored_tokenizer
from anodize.llm.description import Description
from anodize.llm.engine import Task
from anodize.llm.progress import Progress
from anodize.llm.quantization import Quantization
from anodize.partitioner import AnodizePartitioner

# ExecuTorch's verifier refuses some operators that the delegate takes, such as bucketize.
UNVERIFIED = EdgeCompileConfig(_check_ir_validity=False)


@dataclass(frozen=True)
class Job:
    name: str
    config: PreTrainedConfig
    quantization: Quantization | None
    dtype: torch.dtype
    context: int | None
    separate_weights: bool
    partitioner: AnodizePartitioner
    progress: Progress

    def load(
        self, loader: Any, optional: tuple[str, ...] = (), dtype: torch.dtype | str = torch.float32
    ) -> PreTrainedModel:
        """Weights whose names start with one of `optional` may be absent."""
        self.progress("Loading", 0, None)
        with blaming_input(f"cannot load the weights of {self.name}"):
            model, report = loader.from_pretrained(
                self.name,
                config=self.config,
                dtype=dtype,
                trust_remote_code=False,
                output_loading_info=True,
            )
        # transformers has filled them with random numbers.
        if missing := sorted(key for key in report["missing_keys"] if not key.startswith(optional)):
            raise InputError(
                f"{self.name} lacks {len(missing)} of its weights, such as {missing[0]}"
            )
        # A checkpoint may have a head that the task does not need, but the trunk must use it all.
        used = {name for name, _ in model.named_children()}
        for key in sorted(report["unexpected_keys"]):
            own = key.removeprefix(f"{model.base_model_prefix}.")
            is_learned = own.endswith((".weight", ".bias")) and not own.startswith(optional)
            if is_learned and not used.isdisjoint(x.partition(".")[0] for x in (key, own)):
                raise InputError(f"the config.json of {self.name} leaves its weight {key} unused")
        for key, weight in model.named_parameters():
            if not weight.isfinite().all():
                raise InputError(f"the weight {key} of {self.name} holds a NaN or an infinity")
        return model.eval().requires_grad_(False)

    def constants(
        self,
        task: Task,
        tokenizer: PreTrainedTokenizerBase,
        tokenizer_config: dict[str, Any],
        generation_config: dict[str, Any],
    ) -> dict[str, Any]:
        """The constant methods that tell what a file is. Each task adds to the two configs."""
        description = Description(
            None if Path(self.name).is_dir() else self.name,
            self.separate_weights,
            tokenizer.backend_tokenizer.to_str(),
            stored_tokenizer.config_of(tokenizer) | tokenizer_config,
            generation_config,
        )
        return {"get_task": int(task), **description.methods()}
