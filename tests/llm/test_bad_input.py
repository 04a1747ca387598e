"""Bad input gets one line that names the cause, and changes no file."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from executorch.exir import ExecutorchProgramManager, to_edge

from anodize.llm import export_model
from tests.llm.models import TEXT, save, tiny_model


def assert_refused(result, cause):
    is_progress = re.compile(r"\.\.\.$|:\d\d so far").search
    lines = [line for line in result.err.splitlines() if not is_progress(line)]
    assert (result.status, result.out) == (1, "")
    assert len(lines) == 1, result.err
    assert re.match(f"Error: .*{cause}", lines[0]), lines[0]


@pytest.fixture
def refuses_to_export(anodize_command, tmp_path):
    def check(model, *options, cause):
        folder = tmp_path / "output"
        folder.mkdir()
        (folder / "m.pte").write_text("precious")
        result = anodize_command("export", model, "-o", folder / "m.pte", *options)
        assert_refused(result, cause)
        assert [file.read_text() for file in folder.iterdir()] == ["precious"]

    return check


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (
            "--bits 4 --group 64",
            "64 does not divide the 96 columns of model.layers.0.mlp.down_proj",
        ),
        ("--group 8", "from 16 to 256"),
        ("--group 0", "at least one weight"),
        ("--bits 9", "from 1 to 8"),
        ("--bits 4 --size 1MB", "either bits or a size"),
        ("--bits 4 --no-quantize", "cannot be combined"),
        ("--size 1kB", "needs at least"),
        ("--context 65", "more than the model's 64 positions"),
        ("--context 0", "at least 2 tokens"),
        ("--chunk 65", "from 1 to the context"),
        ("--cache-bits 3", "4 or 8 bits"),
        ("--calibration absent.txt", "cannot read absent.txt"),
        (f"--calibration {os.devnull}", "has 0 tokens"),
    ],
)
def test_options_that_cannot_be_met(refuses_to_export, llama_folder, options, cause):
    refuses_to_export(llama_folder, *options.split(), cause=cause)


def test_an_unknown_model(refuses_to_export, tmp_path):
    refuses_to_export(tmp_path / "absent", cause="cannot find the model .*absent")


def test_a_folder_that_is_not_a_model(refuses_to_export, tmp_path):
    refuses_to_export(tmp_path, cause="no config.json")


@pytest.mark.parametrize("kind", ["t5", "vit", "wav2vec2"])
def test_a_model_of_another_task(refuses_to_export, tmp_path, kind):
    transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path)
    cause = f"{kind} model, not a causal language model, .* or Whisper; .*AnodizePartitioner"
    refuses_to_export(tmp_path, cause=cause)


def test_an_encoder_with_the_head_of_another_task(refuses_to_export, tmp_path):
    config = tiny_model("bert", intermediate_size=32).config
    folder = save(transformers.BertForSequenceClassification(config), tmp_path / "model")
    refuses_to_export(folder, cause="BertForSequenceClassification, not a causal language")


@pytest.mark.parametrize(
    ("architecture", "settings", "cause"),
    [
        ("bloom", {}, "attention interface"),
        ("bert", {"intermediate_size": 32}, "see later ones"),
        ("llama", {"vocab_size": 100}, "384 tokens, but the model only 100"),
    ],
)
def test_a_model_that_would_come_out_wrong(
    refuses_to_export, tmp_path, architecture, settings, cause
):
    model = tiny_model(architecture, **settings)
    refuses_to_export(save(model, tmp_path / "model"), cause=cause)


@pytest.mark.parametrize(("factor", "cause"), [(1e6, "overflow float16"), (torch.nan, "NaN")])
def test_weights_that_would_give_no_numbers(refuses_to_export, tmp_path, factor, cause):
    model = tiny_model()
    model.model.layers[0].mlp.down_proj.weight *= factor
    refuses_to_export(save(model, tmp_path / "model"), cause=cause)


def drop_a_weight(folder):
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    del weights["model.norm.weight"]
    safetensors.torch.save_file(weights, folder / "fewer", metadata={"format": "pt"})
    (folder / "fewer").replace(folder / "model.safetensors")


def drop_the_tokenizer(folder):
    for file in folder.glob("tokenizer*"):
        file.unlink()


def ask_for_remote_code(folder):
    config = {"model_type": "novel", "auto_map": {"AutoConfig": "code.Config"}}
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (drop_a_weight, "lacks 1 of its weights, such as model.norm.weight"),
        (drop_the_tokenizer, "tokenizer"),
        (ask_for_remote_code, "custom code"),
        (lambda folder: os.truncate(folder / "model.safetensors", 999), "cannot load the weights"),
    ],
)
def test_an_incomplete_folder(refuses_to_export, llama_folder, tmp_path, damage, cause):
    folder = shutil.copytree(llama_folder, tmp_path / "model")
    damage(folder)
    refuses_to_export(folder, cause=cause)


@pytest.mark.parametrize(
    ("output", "cause"), [("absent/m.pte", "No such file"), (".", "not a regular file")]
)
def test_an_output_that_cannot_be_written(anodize_command, llama_folder, tmp_path, output, cause):
    assert_refused(anodize_command("export", llama_folder, "-o", tmp_path / output), cause)
    assert list(tmp_path.iterdir()) == []


def test_an_interrupted_write_leaves_the_old_file(monkeypatch, tmp_path):
    def write_some(self, stream):
        stream.write(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(ExecutorchProgramManager, "write_to_file", write_some)
    folder = save(tiny_model(num_hidden_layers=1), tmp_path / "model")
    (tmp_path / "m.pte").write_text("precious")
    with pytest.raises(KeyboardInterrupt):
        export_model(folder, tmp_path / "m.pte", None, chunk=1)
    assert (tmp_path / "m.pte").read_text() == "precious"
    assert sorted(file.name for file in tmp_path.iterdir()) == ["m.pte", "model"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([TEXT[:1000]], r"\d+ tokens, more than the context of 64"),
        ([TEXT], "20,000 characters, far more than the context of 64"),
        ([""], "empty"),
        (["caf\udce9"], "utf-8"),
        (["Hi", "--temperature", "-1"], "temperature"),
        (["Hi", "--temperature", "nan"], "temperature"),
        (["Hi", "--top-p", "0"], "top-p"),
    ],
)
def test_a_prompt_that_cannot_be_answered(anodize_command, llama_file, arguments, cause):
    assert_refused(anodize_command("generate", llama_file, *arguments), cause)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_text_in_another_encoding(anodize_command, llama_file, tmp_path, encoding):
    data = ("café" if encoding == "cp1252" else "tea").encode(encoding)
    (tmp_path / "text").write_bytes(data)
    result = anodize_command("eval", llama_file, "--text", tmp_path / "text")
    assert_refused(result, "text is not UTF-8")
    assert_refused(anodize_command("generate", llama_file, stdin=data), "input is not UTF-8")


def test_a_file_that_is_not_a_language_model(anodize_command, llama_file, tmp_path):
    other = to_edge(torch.export.export(torch.nn.ReLU(), (torch.ones(1),))).to_executorch()
    path = tmp_path / "m.pte"
    assert_refused(anodize_command("generate", path, "Hi"), "No such file")
    for content, cause in [
        (b"", "not a .pte"),
        (b"Some notes about a model.", "not a .pte"),
        (other.buffer, "not a language model"),
        (llama_file.read_bytes()[:50_000], "damaged"),
    ]:
        path.write_bytes(content)
        assert_refused(anodize_command("generate", path, "Hi"), cause)


def test_standard_input_is_not_read_past_what_could_fit(anodize_command, llama_file):
    for options in ((), ("--chat",)):
        result = anodize_command("generate", llama_file, *options, stdin=b"word " * 100_000)
        assert "over 16,384 bytes, far more than the context of 64" in result.err
        assert sys.stdin.buffer.tell() == 16_385


@pytest.mark.skipif(sys.platform != "linux", reason="/dev/full is Linux's")
@pytest.mark.parametrize("arguments", [("generate", "Hi"), ("explain", "--json"), ("explain",)])
def test_a_full_disk_on_standard_output(anodize_command, llama_file, monkeypatch, arguments):
    with Path("/dev/full").open("w") as full:
        monkeypatch.setattr(sys, "stdout", full)
        result = anodize_command(arguments[0], llama_file, *arguments[1:])
    assert_refused(result, "No space left on device")
