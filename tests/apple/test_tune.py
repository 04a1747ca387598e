"""`anodize tune` stores only tiles that are faster and right, and only for the GPU it ran on."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.export import Dim
from typer.testing import CliRunner

from anodize import native
from anodize.llm import Decoder
from anodize.tools import cli, trials, tune
from tests.compiler.test_target import tile_on
from tests.compiler.weights import random_linear
from tests.llm.models import tiny_model
from tests.support import Loaded, assert_matches, delegate, in_float64, lower


@pytest.fixture
def thin(tmp_path):
    """A file whose one kernel has the tile ROWS=16 COLUMNS=8 DEEP=2."""
    layer, x = random_linear(256, 40), torch.randn(13, 256)
    path = tmp_path / "model.pte"
    path.write_bytes(delegate(layer, x).data)
    path.chmod(0o640)
    return path, x, in_float64(layer, x)


def with_clock(monkeypatch, seconds_of):
    """The kernels run, but their times are a function of the tile."""
    run = trials.Trials.run

    def timed(self, tiles):
        given = {slot: tiles.get(slot, tile) for c in self.calls for _, slot, tile in c.running}
        return replace(run(self, tiles), seconds={s: seconds_of(t) for s, t in given.items()})

    monkeypatch.setattr(trials.Trials, "run", timed)


def widen(tile):
    yield {**tile, "COLUMNS": 2 * tile["COLUMNS"]}


def test_it_climbs_to_the_fastest_tile_and_stores_it_for_this_gpu_alone(thin, monkeypatch):
    path, x, expected = thin
    before = tile_on(b"Apple M1", Loaded(path.read_bytes()))
    with_clock(monkeypatch, lambda tile: 1 + abs(tile["COLUMNS"] - 32))
    monkeypatch.setattr(tune, "neighbours", widen)
    result = CliRunner().invoke(cli.app, ["tune", str(path), "--repeat", "1"])
    assert result.exit_code == 0, result.output
    assert "COLUMNS=32" in result.output

    tuned, gpu = Loaded(path.read_bytes()), native.device_name().encode()
    assert tile_on(gpu, tuned)[1] == before[1] | {"COLUMNS": 32}
    assert tile_on(b"Apple M1", tuned) == tile_on(gpu + b" Max", tuned) == before
    assert_matches(tuned(x), expected)
    assert path.stat().st_mode & 0o777 == 0o640


def test_a_faster_tile_with_a_wrong_answer_is_refused_and_the_file_is_left_alone(thin, monkeypatch):
    path, _, _ = thin
    data = path.read_bytes()
    with_clock(monkeypatch, lambda tile: 1 / tile["COLUMNS"])
    monkeypatch.setattr(tune, "neighbours", lambda tile: [{**tile, "COLUMNS": 12}])
    monkeypatch.setattr(tune.Tiling, "rules", lambda *_, **__: {})
    (search,) = tune.tune(path, repeats=1)
    assert (search.refused, search.best) == (1, search.first)
    assert path.read_bytes() == data


def test_a_file_that_was_exported_again_meanwhile_is_kept(thin, monkeypatch):
    path, _, _ = thin
    with_clock(monkeypatch, lambda tile: 1 / tile["COLUMNS"])
    monkeypatch.setattr(tune, "neighbours", widen)
    with pytest.raises(ValueError, match="changed while it was being tuned"):
        tune.tune(path, rounds=1, repeats=1, progress=lambda _: path.write_bytes(b"newer"))
    assert path.read_bytes() == b"newer"


@pytest.mark.parametrize("step", [(tune, "_confirmed"), (Path, "replace")], ids=lambda x: x[1])
def test_an_interrupt_leaves_the_file_as_it_was_and_nothing_beside_it(thin, monkeypatch, step):
    def interrupt(*_):
        raise KeyboardInterrupt

    path, _, _ = thin
    data = path.read_bytes()
    with_clock(monkeypatch, lambda tile: 1 / tile["COLUMNS"])
    monkeypatch.setattr(tune, "neighbours", widen)
    monkeypatch.setattr(*step, interrupt)
    result = CliRunner().invoke(cli.app, ["tune", str(path), "--rounds", "1", "--repeat", "1"])
    assert result.exit_code == 130
    assert path.read_bytes() == data
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.slow
def test_a_model_with_a_window_is_also_timed_late_in_a_conversation(tmp_path, capfd):
    decoder = Decoder(tiny_model("gemma3_text", max_position_embeddings=300), 300, 4)
    path = tmp_path / "model.pte"
    path.write_bytes(lower(decoder.export(), target="cpu").data)
    found = trials.Trials(path, native.device_name(), repeats=1)
    calls = {(call.inputs[0].numel(), int(call.inputs[1])) for call in found.calls}
    assert calls == {(1, 0), (3, 0), (4, 0), (1, 256)}
    assert all(seconds > 0 for seconds in found.run({}).seconds.values())
    assert "execute failed" not in capfd.readouterr().err


def test_a_file_with_nothing_to_tune_is_refused(tmp_path):
    path = tmp_path / "model.pte"
    path.write_bytes(delegate(torch.neg, torch.randn(3)).data)
    with pytest.raises(ValueError, match="has no tiles to tune"):
        tune.tune(path)


@pytest.mark.slow
def test_every_legal_neighbour_of_each_familys_tile_is_right(tmp_path, monkeypatch):
    """Linear layers and attention, from one row to many."""

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.project = random_linear(160, 256, dtype=torch.half)

        def forward(self, x):
            heads = self.project(x).view(1, -1, 2, 128).transpose(1, 2) / 8
            return torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)

    path = tmp_path / "model.pte"
    dynamic = [{0: Dim("rows", min=1, max=40)}]
    path.write_bytes(delegate(Block(), torch.randn(40, 160).half(), dynamic=dynamic).data)
    with_clock(monkeypatch, lambda tile: 1)
    searches = tune.tune(path, repeats=1)
    families = {"matvec", "thin_matmul", "tiled_matmul", "attention_by_query", "tiled_attention"}
    assert {search.tiling.family for search in searches} == families
    assert all(len(search.tried) >= 3 and not search.refused for search in searches)
