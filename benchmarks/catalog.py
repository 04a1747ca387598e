"""Every case, by name."""

from dataclasses import replace
from fnmatch import fnmatch

from benchmarks import integer, modules
from benchmarks.cases import Case, DecoderCase, KernelCase
from benchmarks.work import Linear, Model

# Over twice the last-level cache of an H100, and more than that of any Apple chip.
COLD_BYTES = 128 << 20
SMOKE_COLD_BYTES = 16 << 10

SHAPES = [(576, 1536), (1024, 3072), (2560, 9728), (4096, 4096), (4096, 14336), (1024, 151936)]
SMOLLM2 = Model("smollm2-135m", 30, 576, 1536, 9, 3, 64, 49152)
MODELS = [
    SMOLLM2,
    Model("qwen3-0.6b", 28, 1024, 3072, 16, 8, 128, 151936, normalizes_heads=True),
    Model("llama3.2-1b", 16, 2048, 8192, 32, 8, 64, 128256),
    Model("llama3.1-8b", 32, 4096, 14336, 32, 8, 128, 128256, is_tied=False),
]


def _full() -> list[Case]:
    kernels = [
        *(Linear(*shape, bits=bits) for bits in range(1, 9) for shape in SHAPES),
        *(Linear(*shape, rows=rows) for rows in (2, 4, 8, 16) for shape in SHAPES),
        # A prompt needs logits for its last token only.
        *(Linear(*shape, rows=512) for shape in SHAPES[:-1]),
        *(model.attention(keys) for keys in (8192, 32768) for model in MODELS),
        *(model.attention(512, 512) for model in MODELS),
    ]
    short = replace(SMOLLM2, name="smollm2-2layers", layers=2, vocabulary=4096)
    return [
        *(KernelCase(work, COLD_BYTES) for work in kernels),
        DecoderCase(short, (32,), chunk=32, is_run_on_cpu_too=True),
        *(DecoderCase(model, (128, 2048), chunk=512) for model in MODELS),
        *modules.CASES,
        *integer.CASES,
    ]


def _smoke() -> list[Case]:
    tiny = Model("tiny", 1, 128, 128, 2, 1, 64, 64)
    kernels = [Linear(512, 32), Linear(128, 32, rows=4), tiny.attention(33)]
    return [
        *(KernelCase(work, SMOKE_COLD_BYTES) for work in kernels),
        DecoderCase(tiny, (32,), chunk=32),
        *modules.SMOKE_CASES,
        *integer.SMOKE_CASES,
    ]


def select(patterns: list[str], smoke: bool) -> list[Case]:
    """The cases whose names match one of the shell patterns, or all if there is none."""
    cases = _smoke() if smoke else _full()
    for pattern in patterns:
        if not any(fnmatch(case.name, pattern) for case in cases):
            raise SystemExit(f"no case matches {pattern!r}: `python -m benchmarks list` names them")
    return [case for case in cases if any(fnmatch(case.name, p) for p in patterns or ["*"])]
