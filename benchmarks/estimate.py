"""An estimate of tokens/s on Apple's GPUs, beside mlx-lm's. Nothing here is a measurement of ours.

    a pass = bytes / bandwidth + dependent dispatches x their latency + any wait for the host

Two constants are fitted to two published figures, and checked against others.
"""

from dataclasses import dataclass
from typing import NamedTuple

from benchmarks import catalog
from benchmarks.work import Model, Step

POSITION = catalog.POSITIONS[0]
MLX_BITS = 4.5  # for a weight: its default is 4-bit codes, with two 16-bit numbers for each 64
# With these, SmolLM2's perplexity is no worse than under MLX's default: see docs/quantization.md.
EQUAL_QUALITY_BITS = 3.6
DEFAULT_BITS = 4.5  # of its export with no options, which is much closer to float32
SAMPLER_DISPATCHES = 2
WAIT_SECONDS = 0.5e-3  # reports are of 0.2 to 1 ms
# Of a SIMD group, for each weight at 4 bits, from `make inspect`. Each core runs four at once.
CYCLES_BY_ROWS = {1: 2.8, 8: 13.0}
DRAFTED_ROWS = 8
DRAFTED_TOKENS = 4  # that such a pass is assumed to give
# Tokens a pass with prompt lookup: of the two figures for each in docs/engine.md, the lesser.
LOOKUP = {"open questions": 1.095, "replies that quote": 2.14}


class Chip(NamedTuple):
    name: str
    gigabytes_per_second: float  # at its peak
    cores: int
    gigahertz: float


IPHONE = Chip("iPhone 17 Pro", 77, 6, 1.6)
M4 = Chip("M4", 120, 10, 1.47)
M3_PRO = Chip("M3 Pro", 150, 18, 1.38)
M4_PRO = Chip("M4 Pro", 273, 20, 1.58)
M4_MAX = Chip("M4 Max", 546, 40, 1.58)
CHIPS = [IPHONE, M4, M4_MAX]

SMOLLM2, QWEN3_06B, LLAMA_1B, _ = catalog.MODELS
QWEN3_17B = Model("qwen3-1.7b", 28, 2048, 6144, 16, 8, 128, 151936, normalizes_heads=True)
QWEN3_4B = Model("qwen3-4b", 36, 2560, 9728, 32, 8, 128, 151936, normalizes_heads=True)
QWEN3_8B = Model("qwen3-8b", 36, 4096, 12288, 32, 8, 128, 151936, False, True)
LLAMA_3B = Model("llama3.2-3b", 28, 3072, 8192, 24, 8, 128, 128256)
# Each with its goal, and the benchmark's model whose layers have as many dispatches.
MODELS = [(SMOLLM2, 2, SMOLLM2), (QWEN3_06B, 2, QWEN3_06B), (LLAMA_1B, 2, LLAMA_1B)]
MODELS += [(QWEN3_4B, 1.4, QWEN3_06B)]


class Published(NamedTuple):
    chip: Chip
    model: Model
    tokens_per_second: float
    source: str
    position: int = POSITION
    bits: float = MLX_BITS


_VENDOR = "RunAnywhere, 2026"
_SWIFT = "john-rocky/apple-silicon-llm-bench (MLX Swift)"
_OWN = "mlx-lm's BENCHMARKS.md"
FITTED = [Published(M4_MAX, QWEN3_06B, 552, _VENDOR), Published(M4_MAX, QWEN3_4B, 170, _VENDOR)]
HELD_OUT = [
    Published(M4_MAX, LLAMA_3B, 210, _VENDOR),
    Published(M4_MAX, QWEN3_8B, 98.3, _SWIFT),
    Published(M4_MAX, QWEN3_4B, 134.5, _OWN, position=2112),
    Published(M4_MAX, QWEN3_4B, 86.9, _OWN, position=2112, bits=8.5),
    Published(M4_PRO, QWEN3_06B, 284.2, "waybarrios/vllm-mlx#531", bits=8.5),
    Published(M3_PRO, QWEN3_4B, 44.6, "ml-explore/mlx-lm#1569", position=2112),
    Published(IPHONE, QWEN3_17B, 65.1, _SWIFT),
    Published(IPHONE, QWEN3_06B, 119.6, _SWIFT),
]


def weights(model: Model) -> int:
    """That a token reads."""
    layer = sum(part.depth * part.columns for part in model.projections(1).values())
    return model.layers * layer + model.width * model.vocabulary


def seconds_at_peak(chip: Chip, model: Model, bits: float, position: int = POSITION) -> float:
    cache = sum(window.length for window in Step(model, position).attention.weights().values())
    return (weights(model) * bits / 8 + model.layers * cache) / chip.gigabytes_per_second / 1e9


def mlx_stages(model: Model) -> int:
    """Each waits for the one before."""
    return len(model.stages(Step(model, POSITION)))


@dataclass(frozen=True)
class Constants:
    share_of_peak: float  # of the bandwidth
    dispatch_seconds: float

    @staticmethod
    def fitted() -> "Constants":
        (a, b, c), (d, e, f) = (
            (seconds_at_peak(x.chip, x.model, x.bits), mlx_stages(x.model), 1 / x.tokens_per_second)
            for x in FITTED
        )
        return Constants((a * e - b * d) / (c * e - b * f), (a * f - c * d) / (a * e - b * d))

    def mlx(
        self, chip: Chip, model: Model, bits: float = MLX_BITS, position: int = POSITION
    ) -> float:
        """Tokens/s. It queues a step before it reads the last, so it never waits."""
        reading = seconds_at_peak(chip, model, bits, position) / self.share_of_peak
        return 1 / (reading + mlx_stages(model) * self.dispatch_seconds)

    def ours(
        self, chip: Chip, model: Model, dispatches: float, bits: float, tokens_a_pass: float = 1
    ) -> float:
        """Tokens/s. Only a pass with a draft waits for the host."""

        def seconds(rows: int, count: float) -> float:
            reading = seconds_at_peak(chip, model, bits) / self.share_of_peak
            rate = chip.cores * 128 * chip.gigahertz * 1e9
            arithmetic = weights(model) * CYCLES_BY_ROWS[rows] / rate
            return max(reading, arithmetic) + (count + SAMPLER_DISPATCHES) * self.dispatch_seconds

        drafted = (tokens_a_pass - 1) / (DRAFTED_TOKENS - 1)  # the share of passes
        # With that many rows, a layer's two norms are dispatches of their own.
        verifying = seconds(DRAFTED_ROWS, dispatches + 2 * model.layers) + WAIT_SECONDS
        return tokens_a_pass / ((1 - drafted) * seconds(1, dispatches) + drafted * verifying)
