"""`torch.mps.compile_shader` on the simulator.

It keeps to the contract in PyTorch's `torch/csrc/mps/Module.cpp` and `OperationUtils.mm`:
argument i is bound to buffer i; a tensor is its whole storage and an offset, with strides ignored;
a list holds 64-bit integers unless `arg_casts` says otherwise; and the grid is counted in threads.
"""

import ctypes

import numpy as np
import torch

from tests.simulator import metal


class Library:
    def __init__(self, device, source, launches):
        self.device = device
        self.source = source
        self.launches = launches

    def __getattr__(self, name):
        return Kernel(self.device, self.device.pipeline(self.source, name), self.launches)


class Kernel:
    def __init__(self, device, pipeline, launches):
        self.device = device
        self.pipeline = pipeline
        self.launches = launches
        self.max_threads_per_threadgroup = metal.send(
            pipeline, "maxTotalThreadsPerThreadgroup", result=ctypes.c_size_t
        )

    def __call__(self, *arguments, threads, group_size, arg_casts=None):
        assert 1 <= len(threads) == len(group_size) <= 3
        assert np.prod(group_size) <= self.max_threads_per_threadgroup
        threadgroups, partial = np.divmod(threads, group_size)
        assert not partial.any(), "the last threadgroup would be cut short"
        tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
        storages = {x.untyped_storage().data_ptr(): _storage_bytes(x) for x in tensors}
        buffers = {address: self.device.buffer(data) for address, data in storages.items()}

        def bound(argument):
            if isinstance(argument, torch.Tensor):
                offset = argument.storage_offset() * argument.itemsize
                return buffers[argument.untyped_storage().data_ptr()], offset
            assert argument, "an empty list cannot be an argument"
            assert all(type(number) is int for number in argument)
            return np.array(argument, {None: np.int64, "int32": np.int32}[arg_casts]).tobytes()

        self.launches.append([x.data_ptr() for x in tensors])
        self.device.run(self.pipeline, list(map(bound, arguments)), threadgroups, group_size)
        for address, data in storages.items():
            data[:] = metal.contents(buffers[address], np.uint8)[: len(data)]


def _storage_bytes(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()
