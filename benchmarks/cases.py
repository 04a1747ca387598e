"""What Anodize is asked to run: a module to export, the calls to make, and their right answers.

The machine that measures has PyTorch and nothing else, so whatever only export needs is imported
where it is used.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from benchmarks import noise, reference_decoders, references
from benchmarks.noise import Stretch, Weights
from benchmarks.work import GROUP, Attention, Linear, Model, Step, Work, copies_of

if TYPE_CHECKING:
    from anodize.ir.graph import Graph
    from anodize.llm.decoder import Decoder

KERNEL_TOLERANCE = 3e-3
MODEL_TOLERANCE = 1e-2
_SAMPLES = 4096
# Short enough for gzip to see, and prime.
_WEIGHT_PERIOD = 4093


class Call(NamedTuple):
    name: str
    inputs: Sequence[Tensor]
    work: Work | None = None  # what the peers are to do
    is_timed: bool = True  # or else it only leads up to one that is, and is made once


class Exported(NamedTuple):
    program: ExportedProgram
    hollow: dict[str, Stretch]  # the weights that become noise, by name
    answer: Tensor | None = None  # a sample, if the answer cannot be worked out later


def as_exported(partition: ExportedProgram) -> "Graph":
    from anodize.preprocess import lower_methods

    [graph] = lower_methods({"": [partition]})[""]
    return graph


@dataclass(frozen=True)
class KernelCase:
    """One kernel, repeated on fresh weights until `cold_bytes` of them have been read."""

    work: Linear | Attention
    cold_bytes: int
    tolerance = KERNEL_TOLERANCE
    job = "kernels"

    @property
    def name(self) -> str:
        return self.work.name

    @property
    def copies(self) -> int:
        return copies_of(self.work, self.cold_bytes)

    def export(self) -> Exported:
        module = _Kernel(self.work)
        program = torch.export.export(module, tuple(self.calls()[0].inputs))
        return Exported(program, self.work.weights())

    def calls(self) -> list[Call]:
        inputs = [noise.values(*self.work.input_shape)]
        if isinstance(self.work, Attention):
            inputs.append(torch.tensor([self.work.keys - self.work.queries]))
        return [Call(self.name, inputs, self.work)]

    def answers(self, weights: Weights) -> list[Tensor]:
        return [references.answer(self.work, weights)]


class _Kernel(nn.Module):
    def __init__(self, work: Linear | Attention) -> None:
        super().__init__()
        self.work = work
        for name, window in work.weights().items():
            self.register_buffer(name, window.hollow())

    def forward(self, x: Tensor, position: Tensor | None = None) -> Tensor:
        work = self.work
        if isinstance(work, Linear):
            weight = torch.ops.anodize.dequantize(
                self.codes, work.bits, GROUP, work.depth, self.scales, self.offsets
            )
            return nn.functional.linear(x, weight)
        mask = torch.arange(work.keys)[None] <= (position + torch.arange(work.queries))[:, None]
        attended = nn.functional.scaled_dot_product_attention(
            x, self.keys, self.values, mask, enable_gqa=True
        )
        return attended.transpose(1, 2)


@dataclass(frozen=True)
class DecoderCase:
    """A decoder as `anodize export` builds it. It reads a prompt, then steps at each position."""

    model: Model
    positions: tuple[int, ...]
    chunk: int
    is_run_on_cpu_too: bool = False
    tolerance = MODEL_TOLERANCE
    copies = 1

    @property
    def name(self) -> str:
        return f"model/{self.model.name}"

    job = name

    def export(self) -> Exported:
        from anodize.llm.decoder import Decoder
        from anodize.llm.weights import matrices

        network = self._network_without_weights()
        hollow = {}
        for matrix in matrices(network):
            packed, windows = self._packed(matrix.name, matrix.columns, matrix.rows)
            matrix.replace(packed)
            for part, window in windows.items():
                name = _buffer_name(matrix.name, part)
                shape = network.get_buffer(name).shape
                hollow[f"model.{name}"] = Stretch(window.kind, tuple(shape))
        for name, parameter in list(network.named_parameters()):
            owner, _, attribute = name.rpartition(".")
            values = reference_decoders.float_weight(self.model, name, *parameter.shape)
            setattr(network.get_submodule(owner), attribute, nn.Parameter(values, False))
        context = max(self.positions) + self.chunk
        return Exported(self._trace(Decoder(network, context, self.chunk)), hollow)

    def calls(self) -> list[Call]:
        tokens = self._tokens()[None]
        calls = []
        for step, is_timed in self._steps():
            inputs = [tokens[:, step.position :][:, : step.tokens], torch.tensor([step.position])]
            name = step.name if is_timed else f"before/{step.name}"
            calls.append(Call(name, inputs, step if is_timed else None, is_timed))
        return calls

    def answers(self, weights: Weights) -> list[Tensor]:
        def part(matrix: str, kind: str) -> Tensor:
            return weights[f"model.{_buffer_name(matrix, kind)}"].tensor(references.DEVICE)

        ends = self._rows_with_logits()
        tokens = self._tokens()[: max(ends) + 1]
        return list(reference_decoders.logits(self.model, part, tokens, ends))

    def _packed(self, name: str, depth: int, columns: int) -> tuple[nn.Module, dict[str, Stretch]]:
        """A hollow matrix, and the noise that its parts stand for."""
        from anodize.ir.formats import LowBit
        from anodize.llm.weights import PackedWeight

        windows = Linear(depth, columns).weights()
        return PackedWeight(LowBit(4, GROUP), *(w.hollow() for w in windows.values())), windows

    def _trace(self, decoder: "Decoder") -> ExportedProgram:
        return decoder.export()

    def _steps(self) -> Iterator[tuple[Step, bool]]:
        """Each with whether it is timed. A recurrent layer cannot go back, but it can restart."""
        for position in self.positions:
            for start in range(0, position, self.chunk):
                yield Step(self.model, start, min(self.chunk, position - start)), False
            yield Step(self.model, position), True
        yield Step(self.model, 0, self.chunk), True

    def _rows_with_logits(self) -> list[int]:
        return [step.position + step.tokens - 1 for step, _ in self._steps()]

    def _tokens(self) -> Tensor:
        return torch.arange(max(self.positions) + self.chunk) ** 2 % self.model.known_tokens

    def _network_without_weights(self) -> nn.Module:
        import transformers

        config = transformers.AutoConfig.for_model(**self.model.configuration())
        with torch.device("meta"):
            network = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)
        for module in network.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, torch.empty_like(buffer, device="cpu"))
                network._init_weights(module)
        return network.eval()


@dataclass(frozen=True)
class ModuleCase:
    """Any module that returns one tensor. Its answer is worked out at export, and sampled.

    `build`, `inputs` and `peer` run with torch's seed set. `peer` builds the module that PyTorch
    runs on the GPU, on the same inputs. `reference` is given the module and the inputs.
    """

    name: str
    build: Callable[[], nn.Module]
    inputs: Callable[[], Sequence[Tensor]]
    peer: Callable[[], nn.Module] | None = None
    reference: Callable[..., Tensor] | None = None  # by default, the module in float32
    tolerance: float = KERNEL_TOLERANCE
    flops: int = 0  # for the floor; by default, those that the peer does
    copies: int = 4  # in a row, each with weights of its own
    lowering: Callable[[ExportedProgram], "Graph"] = as_exported  # or with a feature turned off
    job: str = "modules"  # one with state needs its own, or it would share that with its like

    def export(self) -> Exported:
        torch.manual_seed(0)
        module = self.build()
        inputs = self.calls()[0].inputs
        with torch.no_grad():
            # So that the program compresses to almost nothing.
            for tensor in module.state_dict().values():
                if type(tensor) is Tensor and tensor.dim() > 1 and tensor.numel() > _WEIGHT_PERIOD:
                    tensor.copy_(noise.repeated(tensor.flatten()[:_WEIGHT_PERIOD], tensor.shape))
            answer = sample((self.reference or _in_float32)(module, *inputs))
            return Exported(torch.export.export(module, tuple(inputs)), {}, answer)

    def calls(self) -> list[Call]:
        torch.manual_seed(1)
        return [Call(self.name, self.inputs())]


class Case(Protocol):
    name: str
    job: str  # cases with the same one share a .pte
    tolerance: float
    copies: int

    def calls(self) -> list[Call]: ...


def _buffer_name(matrix: str, part: str) -> str:
    """Where a model keeps one part of a packed matrix."""
    owner, _, attribute = matrix.rpartition(".")
    is_stack = owner.endswith(".experts")
    return f"{owner}.quantized_{attribute}.{part}" if is_stack else f"{matrix}.quantized.{part}"


def sample(tensor: Tensor) -> Tensor:
    places = torch.arange(_SAMPLES) * 2_147_483_647 % tensor.numel()
    return tensor.flatten()[places].float()


def _in_float32(module: nn.Module, *inputs: Tensor) -> Tensor:
    widened = (x.float() if x.is_floating_point() else x for x in inputs)
    return copy.deepcopy(module).float()(*widened)
