"""Follows a partition's hollow weights through the compiler, which must not read them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np

from anodize.ir import templates
from anodize.ir.values import Buffer, Constant, Value
from benchmarks.noise import Rows, Weights, Window
from benchmarks.partitions import Partition


class HollowWeights:
    def __init__(self, partition: Partition) -> None:
        self.windows = dict(partition.hollow)
        # By the address of their data. Holding the tensors keeps an address from being reused.
        self._tensors = [partition.program.state_dict[name] for name in self.windows]
        self._names = {t.data_ptr(): n for t, n in zip(self._tensors, self.windows, strict=True)}
        self._gathered: dict[str, tuple[str, bytes]] = {}
        self._distinct_indices: dict[bytes, bytes] = {}

    def name_of(self, buffer: Buffer) -> str | None:
        return self._names.get(buffer.data.ctypes.data)

    @contextmanager
    def left_unread(self) -> Iterator[None]:
        """Where the compiler would merge matrices, such as Q, K and V, it gets new noise."""
        gather_rows = templates.gather_rows

        def gather(weights: Sequence[Value], order: np.ndarray) -> Value:
            is_hollow = isinstance(weights[0], Constant) and self.name_of(weights[0].buffer)
            return self._merged(weights, order) if is_hollow else gather_rows(weights, order)

        with mock.patch.object(templates, "gather_rows", gather):
            yield

    def originals(self, placed: Mapping[str, Window]) -> Weights:
        """The module's own weights, given where those of the program are."""
        parts = self._gathered.items()
        return placed | {name: Rows(placed[to], rows) for name, (to, rows) in parts if to in placed}

    def _merged(self, weights: Sequence[Constant], order: np.ndarray) -> Constant:
        names = [self.name_of(weight.buffer) for weight in weights]
        merged, first = "+".join(names), self.windows[names[0]]
        self.windows[merged] = replace(first, shape=(len(order), *first.shape[1:]))
        tensor = self.windows[merged].hollow()
        self._tensors.append(tensor)
        self._names[tensor.data_ptr()] = merged
        ends = np.cumsum([len(weight.data) for weight in weights])
        for name, rows in zip(names, np.split(np.argsort(order), ends[:-1]), strict=True):
            indices = rows.astype(np.int32).tobytes()
            self._gathered[name] = merged, self._distinct_indices.setdefault(indices, indices)
        return Constant(tensor.numpy().view(weights[0].data.dtype), weights[0].dtype)
