"""The real model, from the hub."""

import os
import pydoc_data.topics
import re
import shutil
import subprocess
import sys

import pytest
import torch
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

from anodize.explain import explain
from anodize.llm import Conversation, ExportedModel, Quantization, export_model, quantize, source
from tests.apple import swift_tests
from tests.engine.test_sessions import reply_from_c
from tests.llm.models import logits_of
from tests.runtime.conftest import compiler_for_programs  # noqa: F401
from tests.support import relative_error

pytestmark = pytest.mark.slow

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "\n".join(pydoc_data.topics.topics.values())[:10_000]
PLAIN = Quantization(bits=4, calibrated=False)
PROMPT = 40
CHECKPOINT_BYTES = 269_060_552
STATUS = "print(pathlib.Path('/proc/self/status').read_text() if sys.platform == 'linux' else '')"


def assert_one_short_program(path):
    explanation = explain(path.read_bytes())
    assert (explanation.partitions, explanation.outside) == (1, [])
    assert explanation.dispatches <= 160


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 1e-2)])
def test_four_bits_match_eager_over_a_prefill_and_32_steps(dtype, tolerance, tmp_path):
    (path,) = export_model(NAME, tmp_path / "smollm2.pte", PLAIN, dtype=dtype)
    assert_one_short_program(path)
    assert dtype == torch.float32 or path.stat().st_size <= 85_000_000

    model, tokenizer = source.load_model(NAME), source.load_tokenizer(NAME)
    quantize(model, tokenizer, PLAIN, dtype=dtype)
    tokens = tokenizer(TEXT).input_ids[: PROMPT + 32]
    expected = logits_of(model.float(), tokens)
    exported = ExportedModel(path)
    for length in range(PROMPT, len(tokens) + 1):
        error = relative_error(exported.next_logits(tokens[:length]), expected[length - 1])
        assert error <= tolerance, f"after {length} tokens"


def status_after(code, *arguments):
    """Runs `code` in a new process, and gives what Linux says of that process at its end."""
    code = f"import atexit, pathlib, sys; atexit.register(lambda: {STATUS}); {code}"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.check_output([sys.executable, "-c", code, *arguments], env=environment)


@pytest.fixture(scope="module")
def default_export(tmp_path_factory):
    path = tmp_path_factory.mktemp("default") / "smollm2.pte"
    return path, status_after(
        "import anodize.tools.cli; anodize.tools.cli.main()", "export", NAME, "-o", path
    )


def test_the_default_is_small_and_good(anodize_command, default_export, tmp_path):
    path, _ = default_export
    assert_one_short_program(path)
    assert path.stat().st_size <= 77_500_000
    assert "Paris" in anodize_command("generate", path, "What is the capital of France?").out

    (tmp_path / "text").write_text(TEXT)
    rows = anodize_command("eval", path, "--text", tmp_path / "text").out.splitlines()[1:]
    original, quantized = (float(row.split()[0]) for row in rows)
    assert quantized <= 1.15 * original


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
def test_the_default_export_takes_little_memory(default_export):
    statuses = status_after("import anodize.llm") + default_export[1]
    before, after = (int(kb) * 1024 for kb in re.findall(rb"VmHWM:\s+(\d+)", statuses))
    assert after - before <= 1.5 * CHECKPOINT_BYTES


def test_text_llm_runner_runs_the_default_unchanged(default_export, tmp_path):
    path, _ = default_export
    model = ExportedModel(path)
    model.tokenizer.save_pretrained(tmp_path)
    # The prompt holds the answer, since after this much text the model is unsure of its own.
    question = f"{TEXT[:1500]}\n\nParis is the capital of France. What is the capital of France?"
    prompt = model.tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, tokenize=False
    )
    assert len(model.tokenizer(prompt).input_ids) > model.chunk
    expected = "".join(Conversation(model).reply(question, 12))
    assert "Paris" in expected

    pieces = []
    runner = TextLLMRunner(str(path), str(tmp_path / "tokenizer.json"))
    settings = GenerationConfig(echo=False, max_new_tokens=12, temperature=0)
    runner.generate(prompt, settings, pieces.append)
    assert "".join(pieces).removesuffix(model.tokenizer.eos_token) == expected


@pytest.mark.usefixtures("compiler_for_programs")
def test_c_gives_pythons_greedy_reply(default_export, tmp_path):
    path, _ = default_export
    model = ExportedModel(path)
    conversation = Conversation(model)
    expected = "".join(conversation.reply("What is the capital of France?", 12))
    assert "Paris" in expected
    prompt = model.prompts.encode(conversation.messages[:-1])
    assert model.tokenizer.decode(reply_from_c(path, prompt, 12, tmp_path)) == expected


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("swift"), reason="needs Swift")
def test_swift_gives_pythons_greedy_replies(default_export, tmp_path):
    path, _ = default_export
    (tmp_path / "model.pte").symlink_to(path)
    turns = swift_tests.write_replies(tmp_path, ExportedModel(path))
    assert "Paris" in turns[0]["reply"]
    assert swift_tests.swift_test(tmp_path, "--filter", "greedyRepliesArePythons") == 0
