"""Just enough of Metal's API to compile and time a peer's kernels on the simulator."""

import ctypes
import statistics
from collections.abc import Sequence
from ctypes import byref, c_double, c_int, c_size_t
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import noise
from benchmarks.objects import Objects

_LANGUAGE_VERSION = 3 << 16 | 1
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


class Gpu:
    """The device that the simulator's environment variables ask for."""

    def __init__(self, native: Path) -> None:
        objects = self._objects = Objects(native / "libanodize_simulator.so")
        self._device = objects.library.MTLCreateSystemDefaultDevice()
        if not self._device:
            raise RuntimeError("the simulator has no device")
        self._queue = objects.send(self._device, b"newCommandQueue")
        self.pipeline = cache(self._compile)
        with objects.pool():
            self.name = objects.text(objects.send(self._device, b"name"))

    def _compile(self, kernel: Kernel) -> int:
        objects = self._objects
        with objects.pool():
            options = objects.new(b"MTLCompileOptions")
            objects.send(options, b"setLanguageVersion:", _LANGUAGE_VERSION)
            objects.send(options, b"setFastMathEnabled:", kernel.fast_math)
            constants = objects.new(b"MTLFunctionConstantValues")
            for index, value in kernel.constants:
                setting = (byref(c_int(value)), _DATA_TYPES[type(value)], index)
                objects.send(constants, b"setConstantValue:type:atIndex:", *setting)
            source, entry = objects.string(kernel.source), objects.string(kernel.entry)
            made = objects.send_checked(
                self._device, b"newLibraryWithSource:options:error:", source, options
            )
            made = objects.send_checked(
                made, b"newFunctionWithName:constantValues:error:", entry, constants
            )
            return objects.send_checked(
                self._device, b"newComputePipelineStateWithFunction:error:", made
            )

    def upload(self, tensor: torch.Tensor) -> Address:
        data = noise.bytes_of(tensor)
        made = self._objects.send(self._device, b"newBufferWithLength:options:", len(data), 0)
        self.contents(made).copy_(torch.frombuffer(data, dtype=torch.uint8))
        return Address(made)

    def contents(self, buffer: int) -> torch.Tensor:
        """Its bytes, valid until the GPU next runs."""
        objects = self._objects
        array = (ctypes.c_char * objects.send(buffer, b"length")).from_address(
            objects.send(buffer, b"contents")
        )
        return torch.frombuffer(array, dtype=torch.uint8)

    def microseconds(self, stages: Stages, repeats: int) -> float:
        return 1e6 * statistics.median(self._run(stages) for _ in range(repeats))

    def _run(self, stages: Stages) -> float:
        objects = self._objects
        with objects.pool():
            commands = objects.send(self._queue, b"commandBuffer")
            encoder = objects.send(commands, b"computeCommandEncoderWithDispatchType:", _CONCURRENT)
            try:
                self._encode(stages, encoder)
            finally:
                objects.send(encoder, b"endEncoding")
            objects.send(commands, b"commit")
            objects.send(commands, b"waitUntilCompleted")
            if objects.send(commands, b"status") != _COMPLETED:
                raise RuntimeError(
                    objects.text(
                        objects.send(objects.send(commands, b"error"), b"localizedDescription")
                    )
                )
            start = objects.send(commands, b"GPUStartTime", result=c_double)
            return objects.send(commands, b"GPUEndTime", result=c_double) - start

    def _encode(self, stages: Stages, encoder: int) -> None:
        objects = self._objects
        bound: dict[int, Address | bytes] = {}
        for stage in stages:
            for launch in stage:
                objects.send(encoder, b"setComputePipelineState:", self.pipeline(launch.kernel))
                for slot, argument in enumerate(launch.arguments):
                    if bound.get(slot) == argument:
                        continue
                    bound[slot] = argument
                    if isinstance(argument, bytes):
                        objects.send(
                            encoder, b"setBytes:length:atIndex:", argument, len(argument), slot
                        )
                    else:
                        objects.send(encoder, b"setBuffer:offset:atIndex:", *argument, slot)
                grid = _Size(*launch.threadgroups), _Size(*launch.threads)
                objects.send(encoder, b"dispatchThreadgroups:threadsPerThreadgroup:", *grid)
            objects.send(encoder, b"memoryBarrierWithScope:", _BUFFER_SCOPE)
