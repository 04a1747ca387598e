import re
import shlex
from pathlib import Path

from tests.llm.models import TEXT, save, tiny_model

PAGE = Path(__file__).parents[2] / "docs" / "language-models.md"


def test_the_examples_run_in_order_with_a_tiny_model(anodize_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A folder of this name is found before the hub is asked.
    model = tiny_model(num_hidden_layers=1, max_position_embeddings=8192)
    save(model, tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct")
    Path("notes.txt").write_text(TEXT[:600])

    examples = re.findall(r"```(sh|python)\n(.*?)```", PAGE.read_text(), re.DOTALL)
    for language, code in examples:
        if language == "python":
            exec(code, {})
            continue
        for line in code.splitlines():
            result = anodize_command(*shlex.split(line)[1:])
            assert result.status == 0, f"{line}\n{result.err}"
    assert {file.stem for file in tmp_path.glob("*.pte")} == {
        "model",
        "small",
        "long",
        "five",
        "layer",
    }
