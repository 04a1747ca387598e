"""Calibration on a GPU, and what happens when one fails.

Without a GPU, "cpu:0" stands in for one: it is another device than "cpu", but computes the same.
"""

import functools
from importlib.resources import files

import pytest
import torch
import yaml
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from anodize.llm import InputError
from anodize.llm.quantization import allocation, device, sweep
from anodize.llm.weights import PackedWeight
from tests.llm.models import TEXT, tiny_model
from tests.llm.test_quantization import error_after_quantizing, quantized

STAND_IN = torch.device("cpu:0")
EXPERTS = {"num_local_experts": 4, "intermediate_size": 64, "num_key_value_heads": 2}


def with_a_fault(monkeypatch, fault, architecture="llama", **settings):
    """While the model is on the stand-in, `fault` changes what its last block puts out."""
    monkeypatch.setattr(device, "_roomy_device", lambda _: STAND_IN)
    monkeypatch.setattr(device, "_DOUBTED", ("cpu",))
    model, places = tiny_model(architecture, **settings), []
    model.to = places.append
    model.model.layers[-1].register_forward_hook(
        lambda _, __, output: fault(output) if places[-1] == STAND_IN else output
    )
    return model


def lacks_an_operator(output):
    raise NotImplementedError("no such operator\nadvice")


def runs_out_of_memory_while_rounding(output):
    if len(output) > 1:
        raise RuntimeError("out of memory")
    return output


@pytest.mark.parametrize(
    ("fault", "architecture", "cause"),
    [
        (lambda output: output, "llama", None),
        (lacks_an_operator, "llama", "no such operator"),
        (lambda output: output.flip(-1), "llama", "its results differ from the CPU's"),
        (lambda output: output * torch.nan, "llama", "its results differ from the CPU's"),
        (runs_out_of_memory_while_rounding, "llama", "out of memory"),
        (runs_out_of_memory_while_rounding, "mixtral", "out of memory"),
    ],
)
def test_the_cpu_takes_over_from_a_gpu_that_fails(fault, architecture, cause, monkeypatch, caplog):
    settings = EXPERTS if architecture == "mixtral" else {}
    expected = quantized(model=tiny_model(architecture, **settings), text=TEXT)[0].state_dict()
    model = with_a_fault(monkeypatch, fault, architecture, **settings)
    actual = quantized(model=model, text=TEXT)[0].state_dict()
    assert caplog.messages == ([f"Calibration goes on without cpu:0: {cause}"] if cause else [])
    assert actual.keys() == expected.keys()
    assert all(torch.equal(actual[name], expected[name]) for name in expected)


def test_a_failure_on_a_named_device_names_the_way_out(monkeypatch):
    model = with_a_fault(monkeypatch, lacks_an_operator)
    with pytest.raises(InputError, match=r"on cpu:0, so use --device cpu: no such operator$"):
        quantized(model=model, text=TEXT, device="cpu:0")


def test_a_device_that_cannot_be_used_is_refused():
    with pytest.raises(InputError, match="cannot calibrate on the device abacus"):
        quantized(device="abacus")


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="this machine has no GPU")
def test_calibration_on_a_gpu_is_as_good_as_on_the_cpu():
    gpu = torch.accelerator.current_accelerator().type
    errors = [error_after_quantizing(tiny_model(), 64, device=name) for name in (gpu, "cpu")]
    assert errors[0] < 1.1 * errors[1]


@functools.cache
def operators_of_mps():
    """A build for Linux registers no MPS kernels, but has the table that they are made from."""
    text = (files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text()
    table = {entry["func"].partition("(")[0]: entry for entry in yaml.load(text, yaml.CLoader)}

    def is_served(entry):
        keys = " ".join(entry.get("dispatch", ())).replace(",", "").split()
        if "MPS" in keys or any(key.startswith("Composite") for key in keys):
            return True
        delegate = entry.get("structured_delegate")
        return is_served(table[delegate]) if delegate else not keys

    return {name for name, entry in table.items() if is_served(entry)}


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.types = set(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.names.add(func.name().removeprefix("aten::"))
        self.types |= {x.dtype for x in tree_leaves((args, result)) if torch.is_tensor(x)}
        return result


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma3_text", "mixtral"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_mps_has_every_operator_and_type_that_it_would_be_given(architecture, dtype, monkeypatch):
    def unwatched(function):
        def call(*arguments):
            with _disable_current_modes():
                return function(*arguments)

        return call

    # On a Mac these run on the CPU.
    for owner, name in [
        (sweep, "round_with_compensation"),
        (allocation, "allocate"),
        (PackedWeight, "forward"),
    ]:
        monkeypatch.setattr(owner, name, unwatched(getattr(owner, name)))
    model = tiny_model(architecture, **EXPERTS if architecture == "mixtral" else {}).to(dtype)
    model.set_attn_implementation("sdpa")
    with sdpa_kernel(SDPBackend.MATH), Operators() as seen:
        quantized(model=model)
    assert {"mm", "searchsorted.Tensor", "index_add_"} <= seen.names
    assert seen.names - operators_of_mps() == set()
    assert torch.float64 not in seen.types
