import re
import shlex
from pathlib import Path

import pytest
import soundfile

from tests.tasks import pictures, recordings, sentences

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/tasks.md").read_text()


@pytest.mark.slow
def test_the_examples_run_in_order_with_tiny_models(anodize_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A folder of this name is found before the hub is asked.
    sentences.save_checkpoint(tmp_path / "sentence-transformers/all-MiniLM-L6-v2")
    recordings.save_checkpoint(tmp_path / "openai/whisper-tiny")
    soundfile.write("talk.mp3", recordings.sound(1.5), recordings.RATE)
    pictures.save_checkpoint(tmp_path / "HuggingFaceTB/SmolVLM-256M-Instruct")
    pictures.picture(0, 60, 20).save("photo.jpg")
    names = {}
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", PAGE, re.DOTALL):
        if language == "python":
            exec(code, names)
            continue
        for line in code.splitlines():
            command = shlex.split(line.partition("<")[0])[1:]
            result = anodize_command(*command, stdin=b"A sentence.\n")
            assert result.status == 0, f"{line}\n{result.err}"
    assert -1 < names["similarity"] < 1
    assert names["transcript"].text
    assert names["description"]
    assert names["conversation"].statistics.reused_tokens > 50


def test_the_swift_tests_hold_the_swift_examples():
    files = (ROOT / "swift/Tests/AnodizeTests").glob("*Tests.swift")
    tests = "".join(map(Path.read_text, files)).split()
    examples = re.findall(r"```swift\n(.*?)```", PAGE, re.DOTALL)
    assert examples
    for example in examples:
        assert "".join(example.split()) in "".join(tests)
