"""Each rule of the host API, broken once."""

import ctypes
import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.simulator import metal
from tests.simulator.metal import MetalError, contents, count, encode, send, size, wait

PAGE = 16 << 10
COPY = """kernel void main0(device const float4* a [[buffer(0)]], device float4* out [[buffer(1)]],
    uint i [[thread_position_in_grid]]) { out[i] = a[i]; }"""


@pytest.fixture
def copy(device):
    return device.pipeline(COPY)


@pytest.fixture
def ones(device):
    return device.buffer(np.ones(8, np.float32))


@pytest.fixture
def out(device):
    return device.buffer(np.zeros(8, np.float32))


def pages(number):
    """Zeros that start on a 16 KiB boundary."""
    memory = np.zeros((number + 1) * PAGE, np.uint8)
    return memory[-memory.ctypes.data % PAGE :][: number * PAGE].view(np.float32)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda a, out: [a], "buffer 1 is not bound"),
        (lambda a, out: [None, out], "buffer 0 is not bound"),
        (lambda a, out: [(a, 4), out], "not a multiple of 16"),
        (lambda a, out: [(a, 32), out], "outside a buffer of 32 bytes"),
        (lambda a, out: [bytes(12), out], "has 12 bytes, and its type needs 16"),
        (lambda a, out: [bytes(4097), out], "1 to 4096 bytes"),
        (lambda a, out: [a, bytes(16)], "setBytes cannot supply it"),
        (lambda a, out: [out, out], "aliases another argument"),
        (lambda a, out: [a, out, *[a] * 30], "no buffer slot 31"),
    ],
)
def test_a_bad_argument_fails_the_command_buffer(device, copy, ones, out, arguments, message):
    violations = count("violations")
    with pytest.raises(MetalError, match=message):
        device.run(copy, arguments(ones, out))
    assert count("violations") > violations
    assert not contents(out, np.float32).any()


def test_arguments_at_the_limits_are_accepted(device, copy, ones, out):
    device.run(copy, [np.ones(1024, np.float32).tobytes(), (out, 16), *[ones] * 29])
    assert contents(out, np.float32).tolist() == [0] * 4 + [1] * 4


@pytest.mark.parametrize(
    ("threadgroups", "threads", "message"),
    [
        ((1, 0), 1, "empty"),
        (1, 0, "empty"),
        (1, (32, 33), "limit is 1024"),
        (2**32, 1, "too large"),
    ],
)
def test_a_bad_grid_is_refused(device, copy, ones, out, threadgroups, threads, message):
    with pytest.raises(MetalError, match=message):
        device.run(copy, [ones, out], threadgroups, threads)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (["commit"], "before endEncoding"),
        (["end", "dispatch", "commit"], "after endEncoding"),
        (["end"], "before commit"),
        (["end", "commit", "commit"], "committed twice"),
        (["encoder", "end", "commit"], "has not ended"),
        (["threads", "end", "commit"], "only whole threadgroups"),
    ],
)
def test_calls_out_of_order_are_refused(device, copy, ones, out, steps, message):
    commands = send(device.queue, "commandBuffer")
    encoder = send(commands, "computeCommandEncoder")
    actions = {
        "commit": lambda: send(commands, "commit"),
        "encoder": lambda: send(commands, "computeCommandEncoder"),
        "end": lambda: send(encoder, "endEncoding"),
        "dispatch": lambda: encode(encoder, copy, [ones, out], 1, 1),
        "threads": lambda: send(
            encoder, "dispatchThreads:threadsPerThreadgroup:", size(3), size(2)
        ),
    }
    for step in steps:
        actions[step]()
    with pytest.raises(MetalError, match=message):
        wait(commands)


def test_threadgroup_memory_is_32_kb_in_multiples_of_16(device):
    source = """kernel void main0(device char* out) {{
      threadgroup char large[{}]; threadgroup char small[1]; *out = large[*out] + small[0]; }}"""
    assert send(device.pipeline(source.format(32752)), "staticThreadgroupMemoryLength") == 32768
    with pytest.raises(MetalError, match="32784 bytes of threadgroup memory"):
        device.pipeline(source.format(32753))


def test_language_version_and_math_mode_must_be_set(device):
    for options in [{"version": None}, {"fast_math": None}]:
        with pytest.raises(MetalError, match="must set"):
            device.library(COPY, **options)
    with pytest.raises(MetalError, match="language versions"):
        device.library(COPY, version=4 << 16)


def test_a_buffer_is_not_empty_or_too_long(device):
    for length in [0, send(device.handle, "maxBufferLength") + 1]:
        assert send(device.handle, "newBufferWithLength:options:", length, 0) is None


def test_a_no_copy_buffer_needs_whole_pages_and_shares_them(device, copy):
    source, target = pages(1), pages(2)
    assert device.wrap(target.ctypes.data + 4096, PAGE) is None
    assert device.wrap(target.ctypes.data, PAGE + 4096) is None
    buffers = [device.wrap(array.ctypes.data, array.nbytes) for array in (source, target)]
    target[-1] = 9
    for value in (1, 2):
        source[0] = value
        device.run(copy, buffers)
        assert (target[0], target[-1]) == (value, 9)


def test_two_buffers_over_the_same_bytes_are_a_hazard(device, copy):
    memory = pages(2)
    whole = device.wrap(memory.ctypes.data, 2 * PAGE)
    with pytest.raises(MetalError, match="same bytes"):
        device.run(copy, [whole, device.wrap(memory.ctypes.data + PAGE, PAGE)])


def test_a_result_is_not_there_until_it_is_waited_for(device, copy, ones, out):
    commands = device.commit((copy, [ones, out], 1, 2))
    assert not contents(out, np.float32).any()
    wait(commands)
    assert contents(out, np.float32).all()


def test_memory_in_flight_is_not_written(device, copy, ones, out):
    commands = device.commit((copy, [ones, out], 1, 1))
    contents(ones, np.float32)[0] = 2
    with pytest.raises(MetalError, match="between commit and completion"):
        wait(commands)


def test_memory_in_flight_is_not_freed(device, copy, out):
    memory = mmap.mmap(-1, 2 * PAGE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    commands = device.commit((copy, [device.wrap(address + -address % PAGE, PAGE), out], 1, 1))
    memory.close()
    with pytest.raises(MetalError, match="freed while it was in use"):
        wait(commands)


def test_a_thread_without_an_autorelease_pool_is_caught(device, copy, ones, out):
    with ThreadPoolExecutor(1) as thread, pytest.raises(MetalError, match="no autorelease pool"):
        thread.submit(device.run, copy, [ones, out]).result()


def test_releasing_the_device_while_the_process_exits_is_reported():
    program = """
import ctypes
from tests.simulator.metal import simulator
device = ctypes.c_void_p(simulator().MTLCreateSystemDefaultDevice())
release = simulator().objc_msg_lookup(device, simulator().sel_registerName(b"release"))
ctypes.CDLL(None)["__cxa_atexit"](ctypes.c_void_p(release), device, None)"""
    assert "static destructor" in metal.python(program).communicate()[1]


def test_counters_follow_the_work_and_nothing_stays_alive():
    names = ["dispatches", "command_buffers", "live_objects", "live_bytes", "violations"]
    before = np.array([count(name) for name in names])
    device = metal.Device()
    dispatch = (device.pipeline(COPY), [bytes(16), device.buffer(np.zeros(4, np.float32))], 1, 1)
    wait(device.commit(dispatch, dispatch, dispatch))
    assert count("live_bytes") == before[3] + 16
    device.close()
    assert ([count(name) for name in names] - before).tolist() == [3, 1, 0, 0, 0]
