"""Gives memory back to Linux, so that an export holds only what it is working on."""

import gc
import mmap
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from anodize.heap import release_range, trim_heap

_ELEMENTS_AT_ONCE = 1 << 20
# A GPU is kept busy only by much more.
_ELEMENTS_AT_ONCE_ON_A_GPU = 1 << 25


def row_slices(weight: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """A matrix a few rows at a time, so that neither it nor a float32 copy is ever whole."""
    elements = _ELEMENTS_AT_ONCE if weight.is_cpu else _ELEMENTS_AT_ONCE_ON_A_GPU
    step = max(1, elements // weight.shape[1])
    for start in range(0, len(weight), step):
        part = slice(start, start + step)
        rows = weight.detach()[part]
        yield part, rows
        release_pages(rows)


def release_pages(weight: Tensor) -> None:
    """Unmaps a weight that is read straight from a checkpoint. Its next use maps it again.

    A checkpoint is one mapped file, so without this all of it stays resident until its last
    tensor is freed.
    """
    # An imported matrix has no floats, and so no address.
    if weight.is_cpu and (start := weight.data_ptr()):
        steps = zip(weight.shape, weight.stride(), strict=True)
        last = sum((size - 1) * stride for size, stride in steps)
        release_range(start, start + (last + 1) * weight.itemsize)


def keep_on_disk(modules: Sequence[nn.Module], folder: Path) -> None:
    """Maps the modules' buffers from a nameless file in `folder`, so that they can be released."""
    places = [(module, name) for module in modules for name, _ in module.named_buffers()]
    lengths = [module.get_buffer(name).nbytes for module, name in places]
    with tempfile.TemporaryFile(dir=folder) as file:
        # One mapping for all, since each holds a descriptor.
        mapped = mmap.mmap(
            file.fileno(), file.truncate(sum(lengths) + (len(lengths) + 1) * mmap.PAGESIZE)
        )
        for module, name in places:
            buffer, start = module.get_buffer(name), file.tell()
            # Through the file, since a full disk would end a write to the mapping with a signal.
            file.write(buffer.flatten().view(torch.uint8).numpy().data)
            file.write(bytes(-file.tell() % mmap.PAGESIZE))
            file.flush()
            release_pages(buffer)
            stored = torch.frombuffer(
                mapped, dtype=buffer.dtype, count=buffer.numel(), offset=start
            )
            setattr(module, name, stored.view(buffer.shape))
    collect_garbage()


def collect_garbage() -> None:
    """Graphs are full of cycles, and Python seldom looks for them among older objects."""
    gc.collect()
    trim_heap()
