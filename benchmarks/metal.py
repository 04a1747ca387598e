"""Just enough of Metal's API to compile and time a peer's kernels on the simulator."""

import ctypes
import statistics
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_double, c_int, c_size_t, c_void_p
from functools import cache
from typing import Any, NamedTuple

import torch

from benchmarks import noise
from benchmarks.jobs import NATIVE

_LANGUAGE_VERSION = 3 << 16 | 1
_UTF8 = 4
_CONCURRENT = 1
_BUFFER_SCOPE = 1
_COMPLETED = 4
_DATA_TYPES = {int: 29, bool: 53}


class Kernel(NamedTuple):
    source: str
    entry: str
    constants: tuple[tuple[int, int | bool], ...] = ()
    fast_math: bool = False


class Address(NamedTuple):
    buffer: int
    offset: int = 0


class Launch(NamedTuple):
    kernel: Kernel
    arguments: Sequence[Address | bytes]
    threadgroups: tuple[int, int, int]
    threads: tuple[int, int, int]


# The launches of a stage may overlap, and wait for all those of the stage before.
Stages = list[list[Launch]]


class _Size(ctypes.Structure):
    _fields_ = [(name, c_size_t) for name in ("width", "height", "depth")]


@cache
def _simulator() -> ctypes.CDLL:
    library = ctypes.CDLL(str(NATIVE / "libanodize_simulator.so"))
    for name in ("sel_registerName", "objc_lookUpClass", "objc_msg_lookup"):
        getattr(library, name).restype = c_void_p
    library.MTLCreateSystemDefaultDevice.restype = c_void_p
    return library


def _send(receiver: int | bytes, selector: bytes, *arguments: Any, result: Any = c_void_p) -> Any:
    """A receiver given as bytes is the name of a class."""
    library = _simulator()
    target = c_void_p(library.objc_lookUpClass(receiver) if type(receiver) is bytes else receiver)
    name = c_void_p(library.sel_registerName(selector))
    method = ctypes.CFUNCTYPE(result)(library.objc_msg_lookup(target, name))
    return method(target, name, *(c_size_t(a) if isinstance(a, int) else a for a in arguments))


def _new(class_name: bytes) -> int:
    return _send(_send(class_name, b"alloc"), b"init")


def _string(text: str) -> int:
    return _send(_send(b"NSString", b"alloc"), b"initWithCString:encoding:", text.encode(), _UTF8)


def _text(string: int) -> str:
    return _send(string, b"UTF8String", result=c_char_p).decode()


def _send_checked(receiver: int, selector: bytes, *arguments: Any) -> int:
    error = c_void_p()
    if made := _send(receiver, selector, *arguments, byref(error)):
        return made
    raise RuntimeError(_text(_send(error.value, b"localizedDescription")))


class _AutoreleasePool:
    def __enter__(self) -> None:
        self.pool = _new(b"NSAutoreleasePool")

    def __exit__(self, *_: object) -> None:
        _send(self.pool, b"release")


class Gpu:
    """The device that the simulator's environment variables ask for."""

    def __init__(self) -> None:
        self._device = _simulator().MTLCreateSystemDefaultDevice()
        if not self._device:
            raise RuntimeError("the simulator has no device")
        self._queue = _send(self._device, b"newCommandQueue")
        self.pipeline = cache(self._compile)
        with _AutoreleasePool():
            self.name = _text(_send(self._device, b"name"))

    def _compile(self, kernel: Kernel) -> int:
        with _AutoreleasePool():
            options = _new(b"MTLCompileOptions")
            _send(options, b"setLanguageVersion:", _LANGUAGE_VERSION)
            _send(options, b"setFastMathEnabled:", kernel.fast_math)
            constants = _new(b"MTLFunctionConstantValues")
            for index, value in kernel.constants:
                setting = (byref(c_int(value)), _DATA_TYPES[type(value)], index)
                _send(constants, b"setConstantValue:type:atIndex:", *setting)
            source, entry = _string(kernel.source), _string(kernel.entry)
            made = _send_checked(
                self._device, b"newLibraryWithSource:options:error:", source, options
            )
            made = _send_checked(
                made, b"newFunctionWithName:constantValues:error:", entry, constants
            )
            return _send_checked(self._device, b"newComputePipelineStateWithFunction:error:", made)

    def upload(self, tensor: torch.Tensor) -> Address:
        data = noise.bytes_of(tensor)
        made = _send(self._device, b"newBufferWithLength:options:", len(data), 0)
        self.contents(made).copy_(torch.frombuffer(data, dtype=torch.uint8))
        return Address(made)

    def contents(self, buffer: int) -> torch.Tensor:
        """Its bytes, valid until the GPU next runs."""
        array = (ctypes.c_char * _send(buffer, b"length")).from_address(_send(buffer, b"contents"))
        return torch.frombuffer(array, dtype=torch.uint8)

    def microseconds(self, stages: Stages, repeats: int) -> float:
        return 1e6 * statistics.median(self._run(stages) for _ in range(repeats))

    def _run(self, stages: Stages) -> float:
        with _AutoreleasePool():
            commands = _send(self._queue, b"commandBuffer")
            encoder = _send(commands, b"computeCommandEncoderWithDispatchType:", _CONCURRENT)
            try:
                self._encode(stages, encoder)
            finally:
                _send(encoder, b"endEncoding")
            _send(commands, b"commit")
            _send(commands, b"waitUntilCompleted")
            if _send(commands, b"status") != _COMPLETED:
                raise RuntimeError(_text(_send(_send(commands, b"error"), b"localizedDescription")))
            start = _send(commands, b"GPUStartTime", result=c_double)
            return _send(commands, b"GPUEndTime", result=c_double) - start

    def _encode(self, stages: Stages, encoder: int) -> None:
        bound: dict[int, Address | bytes] = {}
        for stage in stages:
            for launch in stage:
                _send(encoder, b"setComputePipelineState:", self.pipeline(launch.kernel))
                for slot, argument in enumerate(launch.arguments):
                    if bound.get(slot) == argument:
                        continue
                    bound[slot] = argument
                    if isinstance(argument, bytes):
                        _send(encoder, b"setBytes:length:atIndex:", argument, len(argument), slot)
                    else:
                        _send(encoder, b"setBuffer:offset:atIndex:", *argument, slot)
                grid = _Size(*launch.threadgroups), _Size(*launch.threads)
                _send(encoder, b"dispatchThreadgroups:threadsPerThreadgroup:", *grid)
            _send(encoder, b"memoryBarrierWithScope:", _BUFFER_SCOPE)
