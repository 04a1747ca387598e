"""What is compiled before the first result, which a phone takes seconds over after an install."""

import sys
from collections import defaultdict
from dataclasses import replace

import pytest
import torch
from torch.export import Dim

from anodize.kernels.devices import APPLE_PHONE
from anodize.kernels.plan import plan
from anodize.kernels.target import Target
from anodize.payload.builder import build_program
from anodize.payload.expressions import evaluate
from anodize.payload.source import library_source
from anodize.payload.weights import Blob
from benchmarks import catalog
from benchmarks.inspection.subjects import EveryFormat, graph_of
from tests.apple.runner import counts, run_under
from tests.compiler.weights import random_linear
from tests.runtime.conftest import compiler_for_programs  # noqa: F401
from tests.support import assert_matches, delegate, in_float64

SAMPLER_LIBRARIES = 2
CHUNK = 256


@pytest.fixture(scope="module")
def default_mix(tmp_path_factory):
    case = EveryFormat.of(replace(catalog.SMOLLM2, vocabulary=64))
    graph = graph_of(case, tmp_path_factory.mktemp("partitions"))
    blob = Blob(b"", 0, None)
    return build_program(plan(graph, Target(APPLE_PHONE)), defaultdict(lambda: (blob, 0)))


def libraries_of(program, tokens, position):
    """The source of each kernel's library, for the kernels that a call runs."""
    facts = {"InputSize": tokens, "InputElement": position}
    numbers = evaluate(program.expressions, lambda fact, *_: facts.get(fact, 0))
    kernels = {dispatch.kernel for dispatch in program.dispatches if numbers[dispatch.guard]}
    return {k: library_source(program, program.kernels[k], numbers)[0] for k in kernels}


@pytest.mark.parametrize("prompt", [1, 3, 20, 37, 256, 257, 259, 276, 513, 520, 1030])
def test_smollm2s_default_mix_compiles_at_most_ten_libraries_for_its_first_token(
    default_mix, prompt
):
    kernels = {}
    for position in range(0, prompt, CHUNK):
        kernels |= libraries_of(default_mix, min(prompt - position, CHUNK), position)
    libraries = set(kernels.values())
    assert len(libraries) + SAMPLER_LIBRARIES <= 10 < len(kernels)
    # They hold little that the prompt could do without.
    assert sum(source.count("[[kernel]]") for source in libraries) <= len(kernels) + 8


@pytest.fixture(scope="module")
def three_widths(tmp_path_factory):
    """Twelve kernels, of which a call runs three."""
    torch.manual_seed(0)
    layers = (random_linear(64, 64, bits, dtype=torch.half) for bits in (2, 3, 4))
    model, x = torch.nn.Sequential(*layers), torch.randn(40, 64).half()
    folder = tmp_path_factory.mktemp("model")
    loaded = delegate(model, x, dynamic=[{0: Dim("rows", min=1, max=40)}])
    (folder / "model.pte").write_bytes(loaded.data)
    x.numpy().tofile(folder / "x")
    return folder, in_float64(model, x)


def output_under(profile, folder):
    data = bytearray((folder / profile / "0_0.bin").read_bytes())
    return torch.frombuffer(data, dtype=torch.half)


@pytest.mark.skipif(sys.platform != "linux", reason="needs the simulator")
@pytest.mark.usefixtures("compiler_for_programs")
@pytest.mark.parametrize(("profile", "probes"), [("default", 0), ("metal4", 1)])
def test_a_calls_kernels_share_a_library_which_a_second_start_finds_compiled(
    three_widths, profile, probes
):
    folder, expected = three_widths
    for _ in range(2):
        result = run_under(profile, folder, "x")
        assert result.returncode == 0, result.stderr
        found = counts(result)
        assert (found["libraries"], found["pipelines"]) == (1 + probes, 3 + probes)
        assert found["tensor_dispatches"] == 4 * probes
        assert_matches(output_under(profile, folder).view(expected.shape), expected)
    assert found["compilations"] == 0


@pytest.mark.skipif(sys.platform != "linux", reason="needs the simulator")
@pytest.mark.usefixtures("compiler_for_programs")
@pytest.mark.parametrize("profile", ["metal4-refused", "metal4-wrong"])
def test_kernels_that_share_a_library_fall_back_from_metal_4(three_widths, profile):
    folder, expected = three_widths
    result = run_under(profile, folder, "x")
    assert result.returncode == 0, result.stderr
    assert counts(result)["tensor_dispatches"] <= 1  # the probe's
    assert_matches(output_under(profile, folder).view(expected.shape), expected)
