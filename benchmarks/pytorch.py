"""PyTorch on an NVIDIA GPU: tinygemm, cuBLAS, eager modules, and the card's two ceilings."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.cases import ModuleCase
from benchmarks.work import GROUP, Linear, copies_of

_REPEATS = 7


def copy_bandwidth() -> dict[str, object]:
    source = torch.rand(1 << 28, device="cuda")
    microseconds = _timed(partial(torch.empty_like(source).copy_, source))
    return {"bytes_per_us": 2 * source.nbytes / microseconds}


def arithmetic_rate() -> dict[str, object]:
    """In a burst as short as the cases, since a long one lowers the clock."""
    square = torch.randn(4096, 4096, device="cuda", dtype=torch.float16)
    return {"flops_per_us": 2 * 4096**3 / _replayed([lambda: square @ square] * 4)}


def cublas(work: Linear, cold_bytes: int) -> dict[str, object]:
    """The same layer in fp16."""
    x = torch.randn(work.input_shape, device="cuda", dtype=torch.float16)
    copies = -(-cold_bytes // (2 * work.depth * work.columns))
    weights = torch.randn(copies, work.columns, work.depth, device="cuda", dtype=torch.float16)
    return {"us": _replayed([partial(functional.linear, x, weight) for weight in weights])}


def tinygemm(work: Linear, cold_bytes: int) -> dict[str, object]:
    x = torch.randn(work.input_shape, device="cuda", dtype=torch.bfloat16)
    codes = torch.randint(256, (work.columns, work.depth // 2), device="cuda", dtype=torch.uint8)
    packed = torch._convert_weight_to_int4pack(codes, 8 if work.depth % 128 == 0 else 4)
    groups = torch.randn(work.depth // GROUP, work.columns, 2, device="cuda", dtype=torch.bfloat16)
    calls = [
        partial(torch._weight_int4pack_mm, x, packed.clone(), GROUP, groups.clone())
        for _ in range(copies_of(work, cold_bytes))
    ]
    return {"us": _replayed(calls)}


def eager(case: ModuleCase) -> dict[str, object]:
    """Launched from Python as usual, and replayed as a CUDA graph, which leaves only kernels."""
    with torch.device("cuda"):
        module = case.peer().cuda()
    call = partial(module, *(tensor.cuda() for tensor in case.calls()[0].inputs))
    with torch.no_grad():
        with FlopCounterMode(display=False) as counter:
            call()
        figures = {"flops": counter.get_total_flops(), "eager_us": _timed(call)}
        return figures | {"us": _replayed([call] * case.copies)}


def _replayed(calls: Sequence[Callable[[], object]]) -> float:
    """The microseconds of one of the calls, when all are replayed as a CUDA graph."""
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    return _timed(graph.replay) / len(calls)


def _timed(call: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    samples = []
    for _ in range(_REPEATS):
        # Keeps the GPU busy while the host launches, so that the first gap is not counted.
        call()
        start.record()
        call()
        end.record()
        end.synchronize()
        samples.append(1e3 * start.elapsed_time(end))
    return statistics.median(samples)
