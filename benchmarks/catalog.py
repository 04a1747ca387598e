"""Every case, by name."""

from dataclasses import replace
from fnmatch import fnmatch

from benchmarks import autocast, formats, integer, modules, routes, tasks, vision
from benchmarks.cases import Case, DecoderCase, KernelCase
from benchmarks.families import Gemma4, Lfm2, Mixture, Qwen35
from benchmarks.generation import VerifyingCase, sampler_cases
from benchmarks.mix import MixedCase
from benchmarks.work import Attention, Linear, Model

# Over twice the last-level cache of an H100, and more than that of any Apple chip.
COLD_BYTES = 128 << 20
SMOKE_COLD_BYTES = 16 << 10

PROMPT = 512
SHORT_PROMPT = 32
POSITIONS = (128, 2048)
LONG_CONTEXTS = (8192, 32768)
ROW_COUNTS = (2, 4, 8, 16, PROMPT)
SHAPES = [(576, 1536), (1024, 3072), (2560, 9728), (4096, 4096), (4096, 14336), (1024, 151936)]
SMOLLM2 = Model("smollm2-135m", 30, 576, 1536, 9, 3, 64, 49152)
SHORT_SMOLLM2 = replace(SMOLLM2, name="smollm2-2layers", layers=2, vocabulary=4096)
MODELS = [
    SMOLLM2,
    Model("qwen3-0.6b", 28, 1024, 3072, 16, 8, 128, 151936, normalizes_heads=True),
    Model("llama3.2-1b", 16, 2048, 8192, 32, 8, 64, 128256),
    Model("llama3.1-8b", 32, 4096, 14336, 32, 8, 128, 128256, is_tied=False),
]
MIXED = MixedCase(SMOLLM2, POSITIONS[:1], PROMPT)
WITH_APPLE_TILES = [f"model/{model.name}" for model in MODELS[:3]]
VERIFYING = [VerifyingCase(model, (PROMPT,), PROMPT // 2) for model in MODELS[:3]]
# A quarter of OLMoE-1B-7B's layers, which are already many times the size of any GPU's cache.
MIXTURE = Mixture(
    "olmoe-4layers", 4, 2048, 1024, 16, 16, 128, 50304, False, True, experts=64, chosen=8
)
OTHER_MODELS = [
    Qwen35(
        *("qwen3.5-0.8b", 24, 1024, 3584, 8, 2, 256, 248320),
        normalizes_heads=True,
        attending=tuple(range(3, 24, 4)),
        delta_heads=16,
    ),
    Lfm2(
        *("lfm2.5-1.2b", 16, 2048, 8192, 32, 8, 64, 65536),
        normalizes_heads=True,
        attending=(2, 5, 8, 10, 12, 14),
    ),
    Gemma4(
        *("gemma4-e2b", 35, 1536, 6144, 8, 1, 256, 262144),
        attending=tuple(range(4, 35, 5)),
        window=512,
        first_shared=15,
        own_width=256,
    ),
    MIXTURE,
]


def linear(bits: int, rows: int = 1) -> list[Linear]:
    # The last shape gives logits, which a prompt needs for one token only.
    return [Linear(*shape, bits, rows) for shape in (SHAPES[:-1] if rows == PROMPT else SHAPES)]


def attention(keys: int, queries: int = 1) -> list[Attention]:
    return [model.attention(keys, queries) for model in MODELS]


def _full() -> list[Case]:
    kernels = [
        *(work for bits in range(1, 9) for work in linear(bits)),
        *(work for rows in ROW_COUNTS for work in linear(4, rows)),
        *(work for keys in LONG_CONTEXTS for work in attention(keys)),
        *attention(PROMPT, PROMPT),
    ]
    return [
        *(KernelCase(work, COLD_BYTES) for work in kernels),
        DecoderCase(SHORT_SMOLLM2, (SHORT_PROMPT,), SHORT_PROMPT, is_run_on_cpu_too=True),
        *(DecoderCase(model, POSITIONS, PROMPT) for model in (*MODELS, *OTHER_MODELS)),
        MIXED,
        *VERIFYING,
        *sampler_cases(MODELS[1].vocabulary),
        *formats.cases(COLD_BYTES),
        *modules.CASES,
        *tasks.CASES,
        *vision.CASES,
        *integer.CASES,
        *autocast.CASES,
        *routes.CASES,
    ]


def _smoke() -> list[Case]:
    tiny = Model("tiny", 1, 128, 128, 2, 1, 64, 64)
    sizes = (128, 128, 2, 1, 64, 64, True, True)
    others = [
        Qwen35("tiny-qwen3.5", 2, *sizes, attending=(1,), delta_heads=2),
        Lfm2("tiny-lfm2", 2, *sizes, attending=(1,)),
        Gemma4("tiny-gemma4", 3, *sizes, attending=(1, 2), window=32, first_shared=2, own_width=64),
        Mixture("tiny-mixture", 1, *sizes, experts=32, chosen=4),
    ]
    kernels = [Linear(512, 32), Linear(128, 32, rows=4), tiny.attention(33)]
    return [
        *(KernelCase(work, SMOKE_COLD_BYTES) for work in kernels),
        DecoderCase(tiny, (32,), chunk=32),
        MixedCase(replace(SHORT_SMOLLM2, layers=1, vocabulary=64), (3,), chunk=4),
        VerifyingCase(tiny, (32,), chunk=32),
        *sampler_cases(100)[-1:],
        formats.FormatCase("iq4_xs", 512, 32, SMOKE_COLD_BYTES),
        *(DecoderCase(model, (40,), chunk=32) for model in others),
        *modules.SMOKE_CASES,
        *tasks.SMOKE_CASES,
        *vision.SMOKE_CASES,
        *integer.SMOKE_CASES,
        *routes.SMOKE_CASES,
    ]


def select(patterns: list[str], smoke: bool) -> list[Case]:
    """The cases whose names match one of the shell patterns, or all if there is none."""
    cases = _smoke() if smoke else _full()
    for pattern in patterns:
        if not any(fnmatch(case.name, pattern) for case in cases):
            raise SystemExit(f"no case matches {pattern!r}: `python -m benchmarks list` names them")
    return [case for case in cases if any(fnmatch(case.name, p) for p in patterns or ["*"])]
