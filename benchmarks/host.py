"""What needs no GPU: SmolLM2's export, its host time and memory, and its speed on the simulator."""

import json
import os
import re
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from types import FrameType

import torch
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime

import anodize
from anodize import native
from anodize.explain import explain
from benchmarks import bundle, catalog, noise, torch_ops
from benchmarks.cases import DecoderCase
from benchmarks.results import Record, Results

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEPTHS = (4, 16)

COMMAND = [sys.executable, "-c", "from anodize_command import main; raise SystemExit(main())"]
# The calls that ExecuTorch makes to Anodize.
_OURS = {
    anodize.AnodizePartitioner.transform_for_pre_decomposition.__code__,
    anodize.AnodizePartitioner.ops_to_not_decompose.__code__,
    anodize.AnodizePartitioner.partition.__code__,
    anodize.AnodizeBackend.preprocess_multimethod.__code__,
}
_SAMPLE_SECONDS = 0.005


def measure_host(results: Results) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path, kernels = Path(folder, "smollm2.pte"), Path(folder, "kernels")
        os.environ["ANODIZE_SIMULATOR_EXECUTOR"] = "cpu"
        os.environ["ANODIZE_SIMULATOR_CACHE"] = str(kernels)
        results.add("host", "export", partial(_in_new_process, _export, path))
        results.add("host", "depths", _seconds_by_depth)
        if bundle.IS_SIMULATED:
            results.add("host", "generate", partial(_generate, path, kernels))
            results.add("host", "memory", partial(_memory, path))
        results.add("host", "execute", partial(_execute, path))
        results.add("host", "routes", lambda: {"times": torch_ops.overheads()})
        results.add("host", "commands", partial(_commands, path))


def _in_new_process(function: Callable[[Path], Record], path: Path) -> Record:
    """Its time includes the imports, and its memory nothing of ours."""
    start = time.monotonic()
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        figures = pool.submit(function, path).result()
    machine = {"cores": os.cpu_count(), "load": os.getloadavg()[0]}
    return figures | machine | {"seconds": time.monotonic() - start}


@contextmanager
def _our_share() -> Iterator[list[float]]:
    """Samples the stack, and collects the processor seconds that are spent inside Anodize."""
    seconds: list[float] = []
    last = time.process_time()

    def sample(_: int, frame: FrameType | None) -> None:
        nonlocal last
        start, last = last, time.process_time()
        if any(caller.f_code in _OURS for caller, _ in traceback.walk_stack(frame)):
            seconds.append(last - start)

    signal.signal(signal.SIGPROF, sample)
    signal.setitimer(signal.ITIMER_PROF, _SAMPLE_SECONDS, _SAMPLE_SECONDS)
    try:
        yield seconds
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _export(path: Path) -> Record:
    from anodize.tools.cli import app

    options = ["--bits", "4", "--rounding", "nearest", "--context", "1024"]
    with _our_share() as seconds:
        app(["export", MODEL, "-o", str(path), *options], standalone_mode=False)
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return {
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "our_seconds": sum(seconds),
        "peak_bytes": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024),
    }


def _seconds_by_depth() -> Record:
    figures = {}
    for layers in DEPTHS:
        model = replace(catalog.SMOLLM2, layers=layers, vocabulary=256)
        exported = DecoderCase(model, (512,), chunk=256).export().program
        with _our_share() as seconds:
            to_edge_transform_and_lower(exported, partitioner=[anodize.AnodizePartitioner()])
        figures[str(layers)] = sum(seconds)
    return {"our_seconds": figures}


def _generate(path: Path, kernels: Path) -> Record:
    def run() -> tuple[str, int]:
        command = [*COMMAND, "generate", path, "Tell me a story.", "--max-tokens", "64"]
        summary = subprocess.run(command, check=True, capture_output=True, text=True).stderr
        return summary, len(list(kernels.iterdir()))

    # The first reply is long enough for the background to compile what it did not need.
    _, entries = run()
    summary, later_entries = run()
    return {
        "tokens_per_second": float(re.search(r"([\d.]+) tokens/s", summary)[1]),
        "compiled_again": later_entries - entries,
    }


def _memory(path: Path) -> Record:
    count = partial(native.load().anodize_simulator_count, b"live_bytes")
    before = count()
    method = Runtime.get().load_program(path).load_method("forward")
    method.execute([torch.ones(1, 1, dtype=torch.int64), torch.zeros(1, dtype=torch.int64)])
    parts = explain(path.read_bytes())
    return {
        "device_bytes": count() - before,
        **{name: getattr(parts, name) for name in ("weight_bytes", "state_bytes", "arena_bytes")},
    }


def _execute(path: Path) -> Record:
    """As in generation, each call is at the position after the one before."""
    command = [native.RUNNER, path]
    for position in range(128, 160):
        number = path.with_name(str(position))
        number.write_bytes(noise.bytes_of(torch.tensor([position])))
        command += ["--call", "forward", f"{number}:1x1", number]
    lines = subprocess.run(command, check=True, capture_output=True).stdout.splitlines()
    return {"host_us": statistics.median(json.loads(line)["host_us"] for line in lines)}


def _commands(path: Path) -> Record:
    """From start to exit, once the kernels are compiled."""

    def seconds(*arguments: object) -> float:
        start = time.monotonic()
        subprocess.run([*COMMAND, *arguments], check=True, capture_output=True)
        return time.monotonic() - start

    times = {
        "`anodize --help`": seconds("--help"),
        "`anodize explain`": seconds("explain", path),
        "`anodize generate`, one token": seconds("generate", path, "Hello", "--max-tokens", "1"),
    }
    return {"times": times}
