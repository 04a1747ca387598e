"""Packs constant buffers into the blobs that become ExecuTorch's named data."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
import xxhash

from anodize.heap import release_array, trim_heap
from anodize.ir.values import Buffer
from anodize.payload.container import checksum
from anodize.schedule.arena import aligned

PAGE = 16 << 10  # Metal wraps whole pages without a copy
BLOB_TARGET = 64 << 20


@dataclass(eq=False)
class Blob:
    data: bytes
    checksum: int
    file: str | None  # the tag of the .ptd that holds it; None for the .pte
    is_sparse: bool = False  # a call reads only a few rows of each tensor

    @property
    def key(self) -> str:
        return f"anodize_{self.checksum:016x}_{len(self.data):x}"


@dataclass
class _Tensor:
    data: np.ndarray
    buffers: list[Buffer] = field(default_factory=list)
    users: set[str] = field(default_factory=set)


def pack_weights(
    used_by: Mapping[str, Iterable[Buffer]], sparse: Container[Buffer] = ()
) -> dict[Buffer, tuple[Blob, int]]:
    """Each buffer's blob and offset, given the buffers of each method.

    Equal contents are stored once, whatever their names. Tensors share a blob only if the same
    methods use them, so loading a method loads nothing that it does not need. Those that are
    `sparse` are kept from the others, so that the runtime need not keep them resident.
    """
    tensors: dict[bytes, _Tensor] = {}
    for method, buffers in used_by.items():
        for buffer in dict.fromkeys(buffers):
            assert buffer.data is not None
            data = np.ascontiguousarray(buffer.data).reshape(-1).view(np.uint8)
            tensor = tensors.setdefault(xxhash.xxh3_128_digest(data.data), _Tensor(data))
            release_array(data)
            tensor.buffers.append(buffer)
            tensor.users.add(method)

    batches: dict[tuple[frozenset[str], str | None, bool], list[list[_Tensor]]] = defaultdict(list)
    room: dict[object, int] = defaultdict(int)
    for tensor in tensors.values():
        is_sparse = all(buffer in sparse for buffer in tensor.buffers)
        kind = (frozenset(tensor.users), tensor.buffers[0].file, is_sparse)
        if not batches[kind] or len(tensor.data) > room[kind]:
            batches[kind].append([])
            room[kind] = BLOB_TARGET
        batches[kind][-1].append(tensor)
        room[kind] -= aligned(len(tensor.data))

    places: dict[Buffer, tuple[Blob, int]] = {}
    for (_, file, is_sparse), batch_list in batches.items():
        for batch in batch_list:
            places |= _pack_blob(batch, file, is_sparse)
            if batch is not batch_list[-1]:
                trim_heap()
    return places


def _pack_blob(
    tensors: list[_Tensor], file: str | None, is_sparse: bool
) -> dict[Buffer, tuple[Blob, int]]:
    pieces: list[bytes | memoryview] = []
    offsets: dict[Buffer, int] = {}
    length = 0
    for tensor in tensors:
        offsets |= dict.fromkeys(tensor.buffers, length)
        padded = aligned(max(len(tensor.data), 1))
        pieces += [tensor.data.data, bytes(padded - len(tensor.data))]
        length += padded
    data = b"".join([*pieces, bytes(-length % PAGE)])
    # A merged matrix exists only to be packed, and can now be freed.
    for tensor in tensors:
        release_array(tensor.data)
        tensor.data = np.frombuffer(data, np.uint8, len(tensor.data), offsets[tensor.buffers[0]])
        for buffer in tensor.buffers:
            assert buffer.data is not None
            buffer.data = tensor.data.view(buffer.data.dtype).reshape(buffer.data.shape)
    blob = Blob(data, checksum(data), file, is_sparse)
    return {buffer: (blob, offset) for buffer, offset in offsets.items()}
