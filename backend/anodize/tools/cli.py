"""The `anodize` command.

Each command imports what it needs: transformers is optional, and `--help` needs none of `anodize`.
"""

import contextlib
import dataclasses
import importlib.metadata
import json
import os
import re
import signal
import sys
import tomllib
import warnings
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

app = typer.Typer(
    help="Compile models to Metal for ExecuTorch, and run them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}
_UNITS = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_LARGEST = 2**31 - 1

ProgramFile = Annotated[Path, Argument(metavar="FILE", help="A .pte file.")]
LoadedContext = Annotated[
    int | None,
    Option(min=1, help="Allocate for this many tokens, and not all that the file allows."),
]


class Rounding(StrEnum):
    CALIBRATED = "calibrated"
    NEAREST = "nearest"


def _parse_dtype(text: str) -> str:
    name = _DTYPES.get(text, text)
    if name not in _DTYPES.values():
        raise typer.BadParameter(f"{text} is not float16, bfloat16 or float32")
    return name


def _parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([a-z]+)", text.lower())
    if not match or match[2] not in _UNITS:
        raise typer.BadParameter(f"{text} is not a size with a unit, such as 70MB or 1.2GB")
    return round(float(match[1]) * _UNITS[match[2]])


def _parse_template_argument(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals or not name.isidentifier():
        raise typer.BadParameter(f"{text} is not NAME=VALUE")
    try:
        # As a string, Python's False would count as true.
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return name, value


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"anodize {_version()}")
        for package in ("executorch", "torch", "torchao"):
            print(f"{package} {importlib.metadata.version(package)}")
        raise typer.Exit


def _version() -> str:
    # A checkout is used where it lies, and has no installed metadata.
    project = Path(__file__).parents[3] / "pyproject.toml"
    if Path(__file__).parents[2].name == "backend" and project.is_file():
        return tomllib.loads(project.read_text())["project"]["version"]
    return importlib.metadata.version("anodize")


@app.callback()
def options(
    version: Annotated[
        bool, Option("--version", callback=_show_version, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


@app.command()
def export(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A Hugging Face name, a folder, or a GGUF file.")
    ],
    output: Annotated[Path, Option("--output", "-o", help="The .pte to write.")],
    adapter: Annotated[str | None, Option(metavar="DIR", help="A LoRA to merge first.")] = None,
    bits: Annotated[int | None, Option(help="One width, 1 to 8, for every weight.")] = None,
    group: Annotated[int | None, Option(help="Weights to a scale; 32 with --bits.")] = None,
    size: Annotated[
        int | None,
        Option(parser=_parse_size, metavar="70MB", help="Choose widths to fit this file size."),
    ] = None,
    rounding: Annotated[
        Rounding, Option(help="nearest is quicker, and loses more.")
    ] = Rounding.CALIBRATED,
    calibration: Annotated[
        Path | None, Option(help="Text to calibrate on. Otherwise the model writes its own.")
    ] = None,
    device: Annotated[
        str | None, Option(help="Where to calibrate, such as cpu. By default on a GPU, if any.")
    ] = None,
    no_quantize: Annotated[bool, Option("--no-quantize", help="Keep float weights.")] = False,
    dtype: Annotated[
        str, Option(parser=_parse_dtype, metavar="TYPE", help="float16, bfloat16 or float32.")
    ] = "float16",
    context: Annotated[
        int | None, Option(help="The most tokens in a conversation; up to 2048 by default.")
    ] = None,
    chunk: Annotated[
        int | None, Option(help="The most tokens in one call; up to 256 by default.")
    ] = None,
    cache_bits: Annotated[int | None, Option(help="8 or 4, to quantize the cache.")] = None,
    ptd: Annotated[bool, Option("--ptd", help="Put the weights in a .ptd beside it.")] = False,
    text_only: Annotated[bool, Option("--text-only", help="Leave out an image encoder.")] = False,
) -> None:
    """Export a language, vision-language, embedding or speech model, quantized by default."""
    # oneDNN would keep the code for each shape that calibration multiplies, to the very end.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "16")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "16")
    import torch

    from anodize.llm import InputError, Quantization, terminal
    from anodize.llm.files import destinations, protect
    from anodize.tasks import export_model

    text = terminal.read_text(calibration) if calibration else None
    if calibration:
        protect(destinations(output, ptd), [calibration], "--calibration")
    quantization = Quantization(bits, group, size, rounding == Rounding.CALIBRATED, text, device)
    if no_quantize and quantization != Quantization():
        raise InputError("--no-quantize cannot be combined with options that say how to quantize")
    with terminal.progress() as progress:
        files = export_model(
            model,
            output,
            None if no_quantize else quantization,
            adapter=adapter,
            dtype=getattr(torch, dtype),
            context=context,
            chunk=chunk,
            cache_bits=cache_bits,
            separate_weights=ptd,
            text_only=text_only,
            progress=progress,
        )
    for file in files:
        terminal.note(f"Wrote {file} ({file.stat().st_size / 1e6:.1f} MB)")


@app.command()
def generate(
    file: ProgramFile,
    prompt: Annotated[
        str | None, Argument(metavar="[PROMPT]", help="Read from standard input if absent or -.")
    ] = None,
    image: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Show the model this image. Repeatable.")
    ] = None,
    max_tokens: Annotated[int, Option(min=1, help="The longest reply.")] = 256,
    context: LoadedContext = None,
    system: Annotated[str | None, Option(help="The system prompt.")] = None,
    sample: Annotated[
        bool, Option("--sample", help="Sample with the model's own settings.")
    ] = False,
    temperature: Annotated[
        float | None, Option(help="0, the default, always takes the likeliest token.")
    ] = None,
    top_k: Annotated[int | None, Option(help="Sample from this many tokens.")] = None,
    top_p: Annotated[float | None, Option(help="Sample from this much of the probability.")] = None,
    min_p: Annotated[
        float | None, Option(help="Sample from tokens this likely beside the best.")
    ] = None,
    repetition_penalty: Annotated[
        float | None, Option(help="1 for none; the model's own by default.")
    ] = None,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, Option(help="End before this text. Repeatable.")] = None,
    json_schema: Annotated[
        Path | None, Option(metavar="FILE", help="Hold the reply to this JSON schema.")
    ] = None,
    template_argument: Annotated[
        list[str] | None,
        Option(metavar="NAME=VALUE", help="Such as enable_thinking=false. Repeatable."),
    ] = None,
    no_lookup: Annotated[
        bool, Option("--no-lookup", help="Do not draft tokens from the text so far.")
    ] = False,
    chat: Annotated[bool, Option("--chat", help="Keep talking, a line to a turn.")] = False,
    forget: Annotated[
        bool, Option("--forget", help="Drop the oldest turns when the context is full.")
    ] = False,
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")] = False,
) -> None:
    """Answer a prompt. The text goes to standard output, and the speed to standard error."""
    arguments = dict(map(_parse_template_argument, template_argument or ()))
    from anodize.llm import Conversation, ExportedModel, Image, Sampler, terminal

    settings: dict[str, Any] = {
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "seed": seed,
    }
    given = {name: value for name, value in settings.items() if value is not None}
    sampler = Sampler(**given)
    schema = terminal.read_schema(json_schema) if json_schema else None
    images = list(map(Image.of, image or ()))
    model = ExportedModel(file, context)
    if images:
        model.check_takes_images()
    conversation = Conversation(
        model,
        Sampler.of(model, **given) if sample else sampler,
        raw,
        system=system,
        template_arguments=arguments,
        lookup=not no_lookup,
        forget=forget,
    )
    limits = {"max_tokens": max_tokens, "stop": stop or (), "json_schema": schema}
    prompt = None if prompt == "-" else prompt
    if chat:
        terminal.chat(conversation, prompt, model.context, images=images, **limits)
    else:
        prompt = terminal.read_prompt(model.context) if prompt is None else prompt
        terminal.answer(conversation, prompt, images=images, **limits)


@app.command()
def embed(
    file: ProgramFile,
    prompt: Annotated[
        str | None, Option(metavar="NAME", help="One of the model's own prefixes, such as query.")
    ] = None,
    prefix: Annotated[str | None, Option(help="Text to put before each line.")] = None,
) -> None:
    """Read one text a line from standard input, and print each one's vector as a JSON array."""
    from anodize.tasks import Embedder, terminal

    embedder = Embedder(file)
    terminal.embed_lines(embedder, embedder.prefix(prompt, prefix))


@app.command()
def transcribe(
    file: ProgramFile,
    audio: Annotated[Path, Argument(metavar="AUDIO", help="A WAV, FLAC, MP3 or Ogg file.")],
    language: Annotated[
        str | None, Option(metavar="CODE", help="Such as en. Otherwise the model tells it.")
    ] = None,
    timestamps: Annotated[
        bool, Option("--timestamps", help="Print a line for each segment, with its times.")
    ] = False,
) -> None:
    """Print what is said in a recording."""
    from anodize.tasks import Transcriber, terminal

    segments = Transcriber(file).segments(audio, language=language, timestamps=timestamps)
    terminal.show_segments(segments, timestamps, names_language=language is None)


@app.command()
def bench(
    file: ProgramFile,
    prompt_tokens: Annotated[int | None, Option(min=1, help="Up to 512 by default.")] = None,
    reply_tokens: Annotated[int | None, Option(min=2, help="Up to 128 by default.")] = None,
    trials: Annotated[int, Option(min=1, help="Timed runs, after one that warms up.")] = 3,
    context: LoadedContext = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Measure a language model's load time, tokens/s and peak memory on this machine."""
    from anodize.tools.bench import bench, show

    speeds = bench(file, prompt_tokens, reply_tokens, trials, context)
    if as_json:
        print(json.dumps(dataclasses.asdict(speeds), indent=1))
    else:
        show(speeds)


@app.command("eval")
def evaluate(
    file: ProgramFile,
    text: Annotated[Path, Option(help="The text to score.")],
    max_tokens: Annotated[int, Option(min=2, help="How much of the text to score.")] = 1024,
    model: Annotated[str | None, Option(help="The source model, if it cannot be found.")] = None,
    adapter: Annotated[str | None, Option(metavar="DIR", help="A LoRA of the source.")] = None,
) -> None:
    """Measure how closely a file follows its source model, by perplexity and token by token."""
    from anodize import llm
    from anodize.llm import terminal
    from anodize.llm.exported import LONGEST_TOKEN

    content = terminal.read_text(text, max_tokens * LONGEST_TOKEN)
    exported = llm.ExportedModel(file)
    with terminal.progress() as progress:
        result = llm.evaluate(exported, content, max_tokens, model, progress, adapter)
    change = result.perplexity / result.source_perplexity - 1
    print(f"Perplexity over {result.tokens} tokens of {text}")
    print(f"{result.source_perplexity:10.2f}  {result.source}, in float32")
    closeness = f"KL divergence {result.divergence:.4f}, top-1 agreement {result.agreement:.1%}"
    print(f"{result.perplexity:10.2f}  {file} ({change:+.1%}), {closeness}")


@app.command()
def explain(
    file: ProgramFile,
    method: Annotated[str, Option(help="The method to explain.")] = "forward",
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
    size: Annotated[int, Option(min=1, max=_LARGEST, help="Of each dynamic dimension.")] = 1,
    prefill: Annotated[bool, Option("--prefill", help="The call with the largest sizes.")] = False,
    position: Annotated[int, Option(min=0, max=_LARGEST, help="Of every integer input.")] = 0,
    context: Annotated[int | None, Option(min=1, help="Show the memory of this context.")] = None,
    unfold: Annotated[bool, Option("--all", help="List each layer's own lines.")] = False,
    ir: Annotated[bool, Option("--ir", help="Print the IR.")] = False,
    refusals: Annotated[bool, Option("--refusals", help="Print why fusions were refused.")] = False,
    source: Annotated[
        str | None, Option(metavar="N", help="Print the kernel's source of dispatch N.")
    ] = None,
) -> None:
    """Show a program dispatch by dispatch, what stays outside the delegate, and what is slow."""
    if sum([as_json, ir, refusals, source is not None]) > 1:
        raise typer.BadParameter("give only one of --json, --ir, --refusals and --source")
    from anodize.explain import explain
    from anodize.pte import check_is_program
    from anodize.tools.explain import ir_text, refusals_text, show, source_text

    check_is_program(file)
    data = file.read_bytes()
    sizes = "the largest sizes" if prefill else f"size {size}" if size > 1 else "the smallest sizes"
    size = _LARGEST if prefill else size
    if ir:
        print(ir_text(data, method))
    elif refusals:
        print(refusals_text(data, method, folds=not unfold))
    elif source is not None:
        print(source_text(data, method, source, size, position))
    elif as_json:
        explanation = explain(data, method, size, position, context)
        print(json.dumps(dataclasses.asdict(explanation), indent=1))
    else:
        call = f"at {sizes} and position {position}"
        show(explain(data, method, size, position, context), call, folds=not unfold)


@app.command()
def selftest() -> None:
    """Check every family of kernels on this machine's GPU. The report is for pasting into a bug."""
    from anodize.tools.selftest import run

    if not run():
        raise typer.Exit(1)


@app.command()
def profile(
    file: ProgramFile,
    method: Annotated[str, Option(help="The method to run.")] = "forward",
    size: Annotated[
        list[str] | None,
        Option(metavar="[INPUT.DIM=]N", help="Of one dynamic dimension, or of all the others."),
    ] = None,
    position: Annotated[int, Option(min=0, help="The value of every integer input.")] = 0,
    repeat: Annotated[int, Option(min=1, help="How many calls to take the median of.")] = 5,
    sort: Annotated[bool, Option("--sort", help="List the slowest dispatches first.")] = False,
) -> None:
    """Time each dispatch on this machine's GPU, with its bytes and its share of the bandwidth."""
    sizes = dict(map(_parse_dimension, size or []))
    others = sizes.pop("", 1)
    from anodize.tools.profile import profile, show

    show(profile(file, method, others, position, sizes=sizes, repeats=repeat), sort)


@app.command()
def tune(
    file: ProgramFile,
    rounds: Annotated[int, Option(min=1, help="The most tiles to try for each kernel.")] = 60,
    repeat: Annotated[int, Option(min=1, help="How many calls to take the median of.")] = 5,
) -> None:
    """Time other tiles on this machine's GPU, and store the faster ones in the file."""
    from anodize.tools.tune import describe, tune

    searches = tune(file, rounds, repeat, lambda line: print(line, file=sys.stderr, flush=True))
    print(*describe(searches), sep="\n")


def _parse_dimension(text: str) -> tuple[str, int]:
    if not (match := re.fullmatch(r"(?:(\w+\.\d+)=)?([1-9]\d{0,17})", text)):
        raise typer.BadParameter(f"{text} is not a size such as 64 or tokens.1=64")
    return match[1] or "", int(match[2])


def main() -> None:
    # Importing torchao and ExecuTorch gives notices that a user can do nothing about.
    warnings.filterwarnings("ignore", "This API is experimental")
    # As an exception, a termination removes temporary files on its way out.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        try:
            app()
        finally:
            sys.stdout.flush()
    except OSError as error:
        # Python would try once more to write what is buffered, and complain again.
        with contextlib.suppress(OSError):
            sys.stdout.close()
        sys.exit(f"Error: {error.filename or 'cannot write the output'}: {error.strerror or error}")
    except ValueError as error:
        from anodize.errors import InputError

        if not isinstance(error, InputError):
            raise
        sys.exit(f"Error: {error}")
    except ModuleNotFoundError as error:
        if error.name in ("soundfile", "soxr"):
            sys.exit("Error: reading audio needs two libraries: pip install soundfile soxr")
        if error.name not in ("transformers", "tokenizers", "gguf", "llguidance", "PIL"):
            raise
        sys.exit(
            "Error: this command needs transformers, gguf, llguidance and Pillow: "
            "pip install 'transformers==5.27.*' 'gguf==0.19.*' 'llguidance<2' pillow"
        )
