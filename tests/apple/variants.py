"""Every variant of every kernel, with Apple's tiles. It needs no GPU.

`python -m tests.apple.variants` compiles them with Apple's compiler, for macOS and for iOS.
"""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
from torch.export import Dim

from anodize.payload.expressions import evaluate
from anodize.payload.source import kernel_source
from anodize.pte import read_method
from anodize.tools import selftest_cases as cases
from anodize.tools.selftest import export

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
ROWS = (1, 2, 3, 4, 13, 70)  # one for each path of a matmul
GPUS = ("Apple M1", "Apple M4 Max", "Apple A17 Pro GPU", "Apple M5")


def every_row_count(case, axis=0):
    return replace(case, dynamic={axis: Dim("rows", min=1, max=ROWS[-1])})


def all_cases(every_pair=True):
    """Without `every_pair`, each width of weights comes with one of the types."""
    torch.manual_seed(0)
    for number, dtype in enumerate(DTYPES):
        yield cases.functions(dtype)
        yield cases.reductions(dtype)
        yield cases.scans(dtype)
        yield every_row_count(cases.linear(dtype, ROWS[-1]))
        yield every_row_count(cases.low_bit_linear(4, dtype, ROWS[-1], normalizes=True))
        for bits in range(1, 9) if every_pair else range(1 + number, 9, len(DTYPES)):
            yield every_row_count(cases.low_bit_linear(bits, dtype, ROWS[-1]))
        yield every_row_count(cases.attention(dtype, ROWS[-1], 100, size=40), axis=2)
        yield every_row_count(cases.experts(dtype, ROWS[-1]))
        yield cases.attention(dtype, 1, 700)
        yield cases.attention(dtype, 8, 1100, heads=8)
        yield cases.attention(dtype, 20, 40, heads=2, size=128)
    yield from cases.model_sized()
    yield cases.two_formats()
    yield every_row_count(cases.norms_round_a_residual(ROWS[-1]))
    yield cases.sampling()
    yield cases.integers()
    yield cases.recurrence(1)
    yield cases.recurrence(5, rows=7, columns=22, decays=(1, 22))
    yield cases.recurrence(5, corrects=False, rows=64)
    yield cases.recurrence(2, corrects=False, rows=70, columns=16, decays=(70, 16))
    for depth in (64, 1100, 132_000):  # sums in float, int and long
        yield every_row_count(cases.integer_product(depth, ROWS[-1]), axis=1)


def calls(case):
    """The case at each size that takes another kernel."""
    for axis in case.dynamic:
        first, *others = case.inputs
        return [replace(case, inputs=(first.narrow(axis, 0, n).clone(), *others)) for n in ROWS]
    return [case]


class Variant(NamedTuple):
    entry: str
    source: str
    tile: dict[str, int]


def kernels(pte, gpu=GPUS[0]):
    """What the runtime could give to Metal on a GPU of that name."""
    for program in read_method(pte, "forward").partitions:

        def fact(operation, subject, _, texts=program.texts):
            if operation == "DeviceNamed":
                return int(texts[subject].decode() in gpu)
            return int(operation == "InputSize" or (operation == "DeviceFamily" and "M5" in gpu))

        values = evaluate(program.expressions, fact)
        for kernel in program.kernels:
            tile = {macro.name.decode(): values[macro.value] for macro in kernel.macros}
            parts = [(kernel.entry, kernel.source)]
            if (other := kernel.replacement) and values[other.condition]:
                parts += [(other.entry, other.source), (other.probeEntry, other.probeSource)]
            for entry, texts in parts:
                yield Variant(entry.decode(), kernel_source(program, kernel, values, texts), tile)


def sources(pte, gpus=GPUS):
    return list(dict.fromkeys(kernel.source for gpu in gpus for kernel in kernels(pte, gpu)))


def all_sources():
    return {source: case.name for case in all_cases() for source in sources(export(case))}


@cache
def _has_metal4(sdk):
    version = subprocess.check_output(["xcrun", "-sdk", sdk, "--show-sdk-version"], text=True)
    has_it = int(version.split(".")[0]) >= 26
    if not has_it:
        print(f"The {sdk} SDK is older than Metal 4, so the tensor kernels are not compiled")
    return has_it


def _compile(sdk, source):
    """As the runtime does, and in the newest language, which PyTorch may choose."""
    command = ["xcrun", "-sdk", sdk, "metal", "-x", "metal", "-fno-fast-math", "-c", "-"]
    languages = [["-std=metal3.1"], []]
    if "<metal_tensor>" in source:
        languages = [["-std=metal4.0"]] if _has_metal4(sdk) else []
    for language in languages:
        options = {"input": source, "capture_output": True, "text": True}
        result = subprocess.run([*command, *language, "-o", "/dev/null"], check=False, **options)
        if result.returncode:
            return result.stderr
    return None


if __name__ == "__main__":
    names = all_sources()
    jobs = [(sdk, source) for sdk in ("macosx", "iphoneos") for source in names]
    with ThreadPoolExecutor() as pool:
        messages = list(pool.map(lambda job: _compile(*job), jobs))
    for (sdk, source), message in zip(jobs, messages, strict=True):
        if message is not None:
            print(f"{names[source]}, for {sdk}:\n{message}")
    print(f"{messages.count(None)} of {len(jobs)} compiled")
    sys.exit(messages.count(None) != len(jobs))
