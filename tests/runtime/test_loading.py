"""When kernels are compiled, how weights stay resident, and how a call waits."""

import gc
import itertools
import time

import pytest
import torch

from anodize.native import DelegateError
from anodize.payload import schema
from anodize.payload.schema import Operation
from tests.runtime.files import call, load, load_error
from tests.runtime.programs import PAGE, add_weights, macro_value, table
from tests.simulator.metal import count, simulator

# Pipelines last as long as the process, so each test needs kernels that no other has.
VALUES = itertools.count(7000)


def choice_of(kernels, last="macro"):
    """One kernel always runs, and then the one that the input numbers. Returns what each writes."""
    always, *values = itertools.islice(VALUES, 1 + kernels)
    draft = macro_value(lambda draft, n: draft.constant(always))
    bindings = draft.program.dispatches[0].bindings
    for number, value in enumerate(values):
        guard = draft.apply(
            Operation.Equal, draft.apply(Operation.InputInteger), draft.constant(number)
        )
        kernel = draft.kernel(last if value == values[-1] else "macro", VALUE=draft.constant(value))
        draft.dispatch(kernel, bindings, draft.constant(1), guard=guard)
    return draft, values


def test_a_program_of_many_kernels_compiles_what_a_call_needs_and_then_the_rest():
    draft, values = choice_of(11)
    before = count("pipelines")
    program = load(draft)
    program.load_method("forward")
    assert count("pipelines") == before + 1
    assert call(program, 5) == [[values[5]]]
    assert count("pipelines") == before + 2

    deadline = time.monotonic() + 300
    while count("pipelines") < before + 12 and time.monotonic() < deadline:
        time.sleep(0.05)
    assert count("pipelines") == before + 12
    assert [call(program, number)[0][0] for number in range(11)] == values
    assert count("pipelines") == before + 12


def test_a_kernel_that_was_put_off_reports_its_failure_to_the_call_that_needs_it():
    draft, values = choice_of(11, last="broken")
    program = load(draft)
    program.load_method("forward")
    with pytest.raises(DelegateError, match="the kernel broken does not compile"):
        call(program, 10)
    assert call(program, 0) == [[values[0]]]


def test_a_compiler_that_is_cut_off_is_tried_once_more():
    draft, _ = choice_of(0)
    simulator().anodize_simulator_interrupt_compiler(2)
    assert "XPC_ERROR_CONNECTION_INTERRUPTED" in load_error(draft)
    simulator().anodize_simulator_interrupt_compiler(1)
    load(draft).load_method("forward")


def test_weights_are_resident_for_as_long_as_they_are_loaded():
    gc.collect()
    before = count("resident_bytes")
    program = load(add_weights())
    program.load_method("forward")
    assert count("resident_bytes") == before + PAGE
    del program
    gc.collect()
    assert count("resident_bytes") == before


def test_a_sparse_blob_is_read_but_not_kept_resident():
    gc.collect()
    before, draft = count("resident_bytes"), add_weights()
    draft.program.blobs[0].isSparse = True
    program = load(draft)
    assert call(program, torch.ones(2)) == [[1, 2]]
    assert count("resident_bytes") == before


def test_a_call_whose_work_ends_in_time_does_not_sleep():
    program = load(add_weights())
    before = count("sleeps")
    assert call(program, torch.ones(2)) == [[1, 2]]
    assert count("sleeps") == before


def sharing(draft, **fields):
    """Puts all the kernels in one library."""
    for number, kernel in enumerate(draft.program.kernels):
        usual = {"ownTexts": 1, "names": [], "suffix": f"_{number}"}
        kernel.sharing = table(schema.SharingT, **usual | fields)
    return draft


def test_kernels_that_share_a_library_keep_their_own_macros():
    draft, values = choice_of(3)
    before = count("libraries")
    program = load(sharing(draft))
    assert [call(program, number)[0][0] for number in range(3)] == values
    assert count("libraries") == before + 1


def test_a_shared_library_that_does_not_compile_fails_the_load_with_the_cause():
    assert "undeclared" in load_error(sharing(choice_of(3, last="broken")[0]))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"library": 2}, "refers to library 2"),
        ({"ownTexts": 3}, "3 texts that are one kernel's own"),
        ({"suffix": "\n#error"}, "is not an identifier"),
        ({"names": ["a b"]}, "is not an identifier"),
    ],
)
def test_a_library_that_is_described_wrongly_is_refused(fields, message):
    assert message in load_error(sharing(choice_of(1)[0], **fields))
