"""SmolLM2's shapes in the formats that `anodize export` gives its matrices by default.

`python -m benchmarks.mix` quantizes the real model, and records those formats again.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass
from functools import cache
from pathlib import Path

from torch import Tensor, nn

from benchmarks import reference_decoders
from benchmarks.cases import Call, DecoderCase
from benchmarks.formats import FormatCase, Product
from benchmarks.noise import Stretch, Weights
from benchmarks.references import DEVICE
from benchmarks.work import Step

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"

_RECORD = Path(__file__).with_name("default_mix.json")


@dataclass(frozen=True)
class _Matrix(FormatCase):
    own_fields: tuple = ()

    @property
    def fields(self) -> tuple:
        return self.own_fields

    def weights(self) -> dict[str, Stretch]:
        """With factors that make its weights as large as a trained model's."""
        parts = super().weights()
        bits, _, _, scales, *_ = self.fields
        kind = f"{bits}-bit factors" + (" of nibbles" if scales == "e1m2" else "")
        return parts | {"factors": Stretch(kind, parts["factors"].shape)}


@cache
def recorded() -> dict[str, tuple]:
    return {name: tuple(fields) for name, fields in json.loads(_RECORD.read_text()).items()}


@dataclass(frozen=True)
class MixedCase(DecoderCase):
    """MLX's time is that of the same step in `model/`, at its own default."""

    def __repr__(self) -> str:
        """A kept partition is known by this."""
        return f"{self.model}{self.positions}{self.chunk}{recorded()}"

    @property
    def name(self) -> str:
        return f"mix/{self.model.name}"

    job = name

    @staticmethod
    def name_of(step: Step) -> str:
        return f"mix/{step.name}"

    def calls(self) -> list[Call]:
        return [call._replace(name=f"mix/{call.name}", work=None) for call in super().calls()]

    def answers(self, weights: Weights) -> list[Tensor]:
        def matrix(name: str) -> Tensor:
            codes, *others = (
                weights[f"model.{name}.quantized.{part}"].tensor(DEVICE)
                for part in ("codes", "scales", "factors")
            )
            fields = recorded()[name]
            depth = 8 * codes.shape[1] // fields[0]
            return _Matrix("", depth, len(codes), 0, fields).matrix(codes, *others)

        ends = self._rows_with_logits()
        tokens = self._tokens()[: max(ends) + 1]
        return list(reference_decoders.llama_logits(self.model, matrix, tokens, ends))

    def _packed(self, name: str, depth: int, columns: int) -> tuple[nn.Module, dict[str, Stretch]]:
        matrix = _Matrix("", depth, columns, 0, recorded()[name])
        return Product(matrix).weight, matrix.weights()


def record(formats: Mapping[str, object]) -> None:
    """The formats are `Coded`, with a factor for each block."""

    def lines() -> Iterator[str]:
        for name, format in formats.items():
            fields = [getattr(field, "value", field) for field in astuple(format)]
            yield f"{json.dumps(name)}: {json.dumps(fields)}"

    _RECORD.write_text("{\n" + ",\n".join(lines()) + "\n}\n")


if __name__ == "__main__":
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from anodize.llm import quantize

    model = AutoModelForCausalLM.from_pretrained(SOURCE)
    record(quantize(model, AutoTokenizer.from_pretrained(SOURCE)))
