"""An export holds only the weights that it is working on."""

import gc
import re
import sys
import weakref
from pathlib import Path

import pytest
import safetensors.torch
import torch

from anodize import preprocess
from anodize.llm import Decoder, Quantization, export_model, quantize, source
from anodize.llm.evaluation import perplexity
from anodize.llm.memory import release_pages
from tests.llm.models import TEXT, save, some_tokens, tiny_model, tiny_tokenizer
from tests.llm.test_imports import FORMATS, write_layers

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")


def resident_bytes(name):
    """Of the mappings whose heading has `name` in it."""
    text = Path("/proc/self/smaps").read_text()
    mappings = re.findall(r"^(\w+-\w+ .*)\n(?:.*\n)*?Rss: +(\d+)", text, re.MULTILINE)
    return sum(int(kilobytes) * 1024 for heading, kilobytes in mappings if name in heading)


@on_linux
def test_running_a_model_leaves_its_checkpoint_on_disk(tmp_path):
    model = source.load_model(str(save(tiny_model(vocab_size=1 << 17), tmp_path)))
    checkpoint = tmp_path / "model.safetensors"
    model.lm_head.weight.sum()
    assert resident_bytes(str(checkpoint)) > 0.9 * checkpoint.stat().st_size
    perplexity(model, [some_tokens(4)])
    assert resident_bytes(str(checkpoint)) < 0.2 * checkpoint.stat().st_size


@pytest.mark.parametrize("change", [torch.clone, torch.t, lambda weight: weight[500].neg_()._base])
def test_a_released_weight_keeps_its_values_even_if_they_are_not_the_files(change, tmp_path):
    safetensors.torch.save_file({"weight": torch.randn(1000, 100)}, tmp_path / "file")
    weight = change(safetensors.torch.load_file(tmp_path / "file")["weight"])
    expected = weight.clone()
    release_pages(weight)
    assert torch.equal(weight, expected)


@on_linux
def test_imported_codes_are_resident_only_once_while_the_file_is_written(tmp_path, monkeypatch):
    model = tiny_model(num_hidden_layers=1, hidden_size=512, intermediate_size=2048)
    folder = write_layers(model, tmp_path / "gptq", *FORMATS["gptq"])
    (output := tmp_path / "output").mkdir()
    packed, resident, pack = [], [], preprocess.pack_weights

    def watched(*arguments):
        places = pack(*arguments)
        mapped = re.findall(rf"^(\w+)-(\w+) .*{output}", Path("/proc/self/maps").read_text(), re.M)
        packed.append(sum(int(end, 16) - int(start, 16) for start, end in mapped))
        resident.append(resident_bytes(str(output)))
        return places

    monkeypatch.setattr(preprocess, "pack_weights", watched)
    (file,) = export_model(folder, output / "m.pte", chunk=1)
    assert packed[0] > 3 * 512 * 2048 / 2
    assert resident[0] < 0.3 * packed[0]
    assert list(output.iterdir()) == [file]


def test_quantizing_frees_the_float_weights():
    model = tiny_model()
    storage = weakref.ref(model.model.layers[0].mlp.up_proj.weight.untyped_storage())
    quantize(model, tiny_tokenizer(), Quantization(text=TEXT))
    gc.collect()
    assert storage() is None


@on_linux
def test_a_long_context_takes_no_memory_until_it_is_used():
    model = tiny_model()
    before = resident_bytes("")
    decoder = Decoder(model, context=1 << 20, chunk=8)
    assert resident_bytes("") - before < 0.1 * sum(cache.nbytes for cache in decoder.buffers())
