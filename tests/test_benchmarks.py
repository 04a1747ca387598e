"""The benchmarks run at tiny sizes, and do not time a wrong answer."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import bundle, estimate, results
from benchmarks.__main__ import main
from benchmarks.noise import Stretch
from benchmarks.report import write_report
from benchmarks.work import Model

ROOT = Path(__file__).parent.parent
LINEAR = "linear/1row/4bit/512x32"

pytestmark = pytest.mark.skipif(not bundle.IS_SIMULATED, reason="the peer needs the simulator")


def benchmarks(*arguments, folder, path=""):
    command = [sys.executable, "-m", "benchmarks", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(path)}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def measured(folder, *arguments):
    """From inside the bundle, with no compiler."""
    finished = benchmarks("measure", "--results", "results.jsonl", *arguments, folder=folder)
    return finished, results.read([folder / "results.jsonl"])


def test_a_bundle_times_right_answers_and_refuses_wrong_ones(tmp_path):
    folder = tmp_path / "bundle"
    tile = "COLUMNS=4 TEAM=2 THREADS=2"
    options = ["--bundle", folder, "--cache", tmp_path / "cache", "--sweep", tile]
    cases = [LINEAR, "attention/*", "norm/*"]
    prepared = benchmarks(
        "prepare", "--smoke", *cases, *options, folder=ROOT, path=ROOT / "backend"
    )
    assert prepared.returncode == 0, prepared.stdout + prepared.stderr

    finished, records = measured(folder)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    works = results.by_work(records)
    assert works[LINEAR].keys() == {"anodize", "mlx", "floor"}
    assert all(works[name]["anodize"]["error"] < 1e-3 for name in works.keys() - {"machine"})
    [swept] = [record for record in records if record["work"] == LINEAR and record.get("variant")]
    assert tile in swept["tile"]
    assert swept["error"] < 1e-3

    job = bundle.load(folder, "kernels")
    job.methods[0].weights["codes"] = Stretch("codes", (32, 256), offset=1)
    bundle.save(folder, "kernels", job)
    finished, records = measured(folder, "--no-peers")
    assert finished.returncode == 1
    assert [record["work"] for record in records if "failure" in record] == [LINEAR]
    assert "anodize" not in results.by_work(records)[LINEAR]


def test_a_machine_with_no_gpu_is_told_so_before_the_slow_work(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["benchmarks", "--bundle", str(tmp_path / "bundle")])
    with pytest.raises(SystemExit, match="no NVIDIA GPU"):
        main()
    assert not list(tmp_path.iterdir())


def test_the_estimate_counts_bytes_and_dispatches():
    constants = estimate.Constants(share_of_peak=0.5, dispatch_seconds=1e-5)
    chip = estimate.Chip("", gigabytes_per_second=2, cores=1000, gigahertz=1)
    model = Model(
        "", layers=1, width=64, hidden=128, heads=2, key_heads=1, head_size=32, vocabulary=100
    )
    weights = 2 * 64 * 64 + 2 * 64 * 32 + 3 * 64 * 128 + 64 * 100
    cache = 2 * 129 * 32 * 2
    seconds = (weights * 4 / 8 + cache) / 1e9
    assert constants.mlx(chip, model, bits=4) == pytest.approx(1 / (seconds + 15e-5))
    assert constants.ours(chip, model, dispatches=7, bits=4) == pytest.approx(1 / (seconds + 9e-5))


def test_the_estimate_is_fitted_to_figures_that_it_is_not_checked_against():
    constants = estimate.Constants.fitted()
    for chip, model, published, _, position, bits in estimate.FITTED:
        assert constants.mlx(chip, model, bits, position) == pytest.approx(published)
    errors = [
        constants.mlx(chip, model, bits, position) / published - 1
        for chip, model, published, _, position, bits in estimate.HELD_OUT
    ]
    assert f"{min(errors):+.0%} to {max(errors):+.0%}" in (ROOT / "README.md").read_text()


def test_the_report_sets_each_figure_beside_its_target(tmp_path):
    page = Path(shutil.copy(ROOT / "docs/performance.md", tmp_path))
    times = {(128, "anodize"): 400, (128, "mlx"): 1000, (2048, "anodize"): 800, (2048, "mlx"): 1000}
    records = [
        {"work": f"decode/smollm2-135m/{position}", "side": side, "us": microseconds}
        for (position, side), microseconds in times.items()
    ]
    records.append(records[0] | {"variant": results.APPLE_TILES, "us": 500})
    write_report(results.by_work(records), page)
    text = page.read_text()
    assert "| Decode, smollm2-135m, position 128 | 2x MLX | 2.50x | yes |" in text
    assert "| Decode, smollm2-135m, position 2048 | 2x MLX | 1.25x | no |" in text
    assert "| Decode, qwen3-0.6b, position 128 | 2x MLX | - | - |" in text
    assert "| decode/smollm2-135m/128 | 500 | 2.00x | 2.50x |" in text
    assert page.with_suffix(".svg").exists()


def test_the_report_of_one_stage_keeps_the_tables_of_the_others(tmp_path):
    page = tmp_path / "page.md"
    marked = "<!-- {0} -->\nkept {0}\n<!-- end -->\n"
    page.write_text("".join(map(marked.format, ["agreement", "host", "commands"])))

    def kept_after(**record):
        write_report(results.by_work([record]), page)
        return [line[5:] for line in page.read_text().splitlines() if line.startswith("kept ")]

    assert kept_after(work="host", side="execute", host_us=17) == ["agreement", "commands"]
    assert not page.with_name("performance.svg").exists()
    assert kept_after(work="decode/smollm2-135m/128", side="anodize", us=400) == ["commands"]
    assert "| 50 µs | 17 µs |" in page.read_text()


@pytest.mark.slow
def test_every_smoke_case_is_right(tmp_path):
    options = [f"--{name}={tmp_path / name}" for name in ("bundle", "cache", "results")]
    finished = benchmarks("--smoke", "--profile", *options, folder=ROOT, path=ROOT / "backend")
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert results.by_work(results.read([tmp_path / "results"]))["decode/tiny/32"].keys() == {
        "anodize",
        "mlx",
    }
