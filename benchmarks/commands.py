"""`anodize embed`, `transcribe` and `generate --image` by the wall clock, whole and by stage.

Each model runs once before it is timed, which compiles its kernels. The speech is espeak-ng's.
benchmarks/tasks.py and vision.py have the GPU's part of each stage.
"""

import pydoc_data.topics
import subprocess
import time
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import PIL.Image

from anodize import llm, tasks
from anodize.tasks import audio
from benchmarks import image_quality
from benchmarks.host import COMMAND
from benchmarks.results import Record, Results

_SENTENCES = " ".join(pydoc_data.topics.topics["objects"].split()[4:]).split(". ") * 4
_QUESTION = "What is this?"
_REPLY_TOKENS = 16


def measure_commands(results: Results, folder: Path) -> None:
    """`folder` keeps the default exports from one run to the next."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, count in {"1 line": 1, "100 lines": 100}.items():
        results.add("commands", f"`embed`, {name}", partial(_embed, folder, count))
    for name, count in {"one sentence": 1, "ten sentences": 10}.items():
        results.add("commands", f"`transcribe`, {name}", partial(_transcribe, folder, count))
    for name, size in {"small": (640, 480), "large": (4032, 3024)}.items():
        results.add("commands", f"`generate --image`, {name}", partial(_describe, folder, size))


def _embed(folder: Path, count: int) -> Record:
    path, texts = _exported("sentence-transformers/all-MiniLM-L6-v2", folder), _SENTENCES[:count]
    figures: Record = {"input": f"{sum(len(text.split()) for text in texts):,} words"}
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


def _describe(folder: Path, size: tuple[int, int]) -> Record:
    path, photo = image_quality.untiled_export(folder), folder / "photo.jpg"
    PIL.Image.open(str(files("skimage.data") / "coffee.png")).resize(size).save(photo)
    figures: Record = {"input": f"{size[0]} by {size[1]}"}
    image = _timed(figures, "read", llm.Image.of, photo)
    list(llm.Conversation(llm.ExportedModel(path)).reply(_QUESTION, 2, images=[image]))
    conversation = llm.Conversation(_timed(figures, "load", llm.ExportedModel, path))
    _timed(figures, "model", list, conversation.reply(_QUESTION, _REPLY_TOKENS, images=[image]))
    options = ("--image", photo, "--max-tokens", str(_REPLY_TOKENS))
    _timed(figures, "whole", _run, "", "generate", path, _QUESTION, *options)
    return figures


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
