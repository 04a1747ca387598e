"""`anodize embed` and `anodize transcribe` by the wall clock, whole and by stage.

The speech is espeak-ng's. benchmarks/tasks.py has the GPU's part of each stage.
"""

import pydoc_data.topics
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from anodize import tasks
from anodize.tasks import audio
from benchmarks.host import COMMAND
from benchmarks.results import Record, Results

_SENTENCES = " ".join(pydoc_data.topics.topics["objects"].split()[4:]).split(". ") * 4


def measure_commands(results: Results, folder: Path) -> None:
    """`folder` keeps the default exports from one run to the next."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, count in {"1 line": 1, "100 lines": 100}.items():
        results.add("commands", f"`embed`, {name}", partial(_embed, folder, count))
    for name, count in {"one sentence": 1, "ten sentences": 10}.items():
        results.add("commands", f"`transcribe`, {name}", partial(_transcribe, folder, count))


def _embed(folder: Path, count: int) -> Record:
    path, texts = _exported("sentence-transformers/all-MiniLM-L6-v2", folder), _SENTENCES[:count]
    figures: Record = {"input": f"{sum(len(text.split()) for text in texts):,} words"}
    # The first run compiles the kernels.
    tasks.Embedder(path).embed(texts)
    embedder = _timed(figures, "load", tasks.Embedder, path)
    _timed(figures, "model", embedder.embed, texts)
    _timed(figures, "whole", _run, "\n".join(texts), "embed", path)
    return figures


def _transcribe(folder: Path, count: int) -> Record:
    path, speech = _exported("openai/whisper-tiny", folder), folder / "speech.wav"
    subprocess.run(["espeak-ng", "-w", speech, ". ".join(_SENTENCES[:count])], check=True)
    figures: Record = {}
    first = tasks.Transcriber(path)
    samples = _timed(figures, "read", audio.read, speech, first.sample_rate)
    next(first.segments(samples[: first.sample_rate]), None)
    del first
    transcriber = _timed(figures, "load", tasks.Transcriber, path)
    _timed(figures, "model", transcriber.transcribe, samples)
    _timed(figures, "whole", _run, "", "transcribe", path, speech)
    return figures | {"input": f"{len(samples) / transcriber.sample_rate:.0f} s"}


def _exported(name: str, folder: Path) -> Path:
    path = folder / f"{Path(name).name}.pte"
    if not path.exists():
        tasks.export_model(name, path)
    return path


def _run(stdin: str, *arguments: str | Path) -> None:
    subprocess.run([*COMMAND, *arguments], input=stdin.encode(), check=True, capture_output=True)


def _timed(figures: Record, stage: str, function: Callable[..., Any], *arguments: Any) -> Any:
    start = time.monotonic()
    result = function(*arguments)
    figures[stage] = time.monotonic() - start
    return result
