"""Layers that carry a state of a fixed size: short convolutions and linear recurrences.

transformers has no registry for them. Each modelling file has functions or methods of the same
names, and those are replaced while a `Decoder` runs.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel
from transformers.activations import ACT2FN

from anodize.llm.patching import modelling_files, overriding, replacing
from anodize.llm.states import Call, LayerState, Rollback, current_call
from anodize.ops.recurrence import recurrence
from anodize.ops.stored import stored

# The values of a configuration's `layer_types` that may have such a layer.
LAYER_TYPES = {"conv", "linear_attention", "mamba", "hybrid", "hybrid_sliding"}

# A matrix cannot be rewound, so going back by a token takes a whole copy of it.
_MATRIX_ROLLBACK = 3
_CONVOLUTION_ROLLBACK = 8


class RecentInputs(LayerState):
    """A ring of a convolution's last inputs: those that it reads, and `rollback` more."""

    inputs: Tensor

    def __init__(self, channels: int, reach: int, rollback: int) -> None:
        super().__init__()
        self.reach = reach
        self.rollback = Rollback(rollback, reach + rollback)
        self.keep("inputs", reach + rollback, channels, dtype=torch.float32)

    def forward(self, call: Call, new: Tensor) -> Tensor:
        """`new`, which is [tokens, channels], after the `reach` inputs before it."""
        slots, last = len(self.inputs), new.shape[0] - 1
        earlier = call.position + torch.arange(-self.reach, 0)
        history = torch.where(earlier[:, None] >= 0, self.inputs[earlier % slots], 0)
        # For each slot, the latest of the new tokens that goes there, which is negative if none.
        latest = last - (call.position + last - torch.arange(slots)) % slots
        self.inputs.copy_(torch.where(latest[:, None] >= 0, new[latest.clamp(min=0)], self.inputs))
        return torch.cat([history, new])


class RecurrentMatrices(LayerState):
    """A ring of each head's matrix, as it was before each of the last few positions."""

    matrices: Tensor

    def __init__(self, heads: int, rows: int, columns: int) -> None:
        super().__init__()
        self.rollback = Rollback(_MATRIX_ROLLBACK, _MATRIX_ROLLBACK + 1)
        self.keep("matrices", _MATRIX_ROLLBACK + 1, heads, rows, columns, dtype=torch.float32)

    def forward(self, call: Call, *operands: Tensor, corrects: bool, normalizes: bool) -> Tensor:
        slot, continues = call.position % len(self.matrices), call.position != 0
        floats = (operand.float() for operand in operands)
        outputs, new = recurrence(self.matrices, slot, continues, *floats, corrects, normalizes)
        self.matrices.copy_(new)
        return outputs


STATES = (RecentInputs, RecurrentMatrices)


def _recur(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    decay: Tensor,
    strength: Tensor,
    corrects: bool = False,
    normalizes: bool = False,
) -> Tensor:
    """The operands are those of `anodize::recurrence`."""
    call = current_call()
    state = call.state(lambda: RecurrentMatrices(value.shape[1], value.shape[2], key.shape[2]))
    operands = (query, key, value, decay, strength)
    outputs: Tensor = state(call, *operands, corrects=corrects, normalizes=normalizes)
    return outputs


def _convolve(
    rollback: int,
    conv1d: nn.Conv1d,
    hidden_states: Tensor,
    *_: object,
    activation: str | None = None,
    dilation: int = 1,
    **__: object,
) -> Tensor:
    """A causal convolution of each channel of [1, channels, tokens]."""
    call, (channels, count) = current_call(), hidden_states.shape[1:]
    taps = conv1d.weight[:, 0].float().T
    state = call.state(lambda: RecentInputs(channels, (len(taps) - 1) * dilation, rollback))
    inputs = state(call, hidden_states[0].T.float())
    terms = [inputs.narrow(0, n * dilation, count) * taps[n] for n in range(len(taps))]
    total = sum(terms[1:], terms[0] if conv1d.bias is None else terms[0] + conv1d.bias.float())
    output: Tensor = total if activation is None else ACT2FN[activation](total)
    # By itself it can run in the projection before it. With a gate after it, it could not.
    return stored(output).T[None]


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *_: object,
    use_qk_l2norm_in_kernel: bool = False,
    **__: object,
) -> tuple[Tensor, None]:
    """Operands start with [1, tokens, heads]. `g` has one logarithm for a head or for a column."""
    decay = g[0].float().exp().reshape(*g.shape[1:3], 1, -1)
    operands = (query[0], key[0], value[0], decay, beta[0, :, :, None])
    outputs = _recur(*operands, corrects=True, normalizes=use_qk_l2norm_in_kernel)
    return outputs[None] * key.shape[-1] ** -0.5, None


def _mamba2_scan(
    module: Any,
    hidden_states: Tensor,
    keys: Tensor,
    queries: Tensor,
    dt: Tensor,
    *_: object,
    **__: object,
) -> Tensor:
    """Operands are [1, tokens, size]. The papers call the keys B, and the queries C."""
    x = hidden_states[0].unflatten(-1, (module.num_heads, -1))
    key, query = (each[0].unflatten(-1, (module.n_groups, -1)) for each in (keys, queries))
    # Computed twice, so that the decay need not wait for a dispatch that stores the step.
    step, again = (
        functional.softplus(dt[0] + module.dt_bias).clamp(*module.time_step_limit) for _ in range(2)
    )
    decay = (again * -module.A_log.float().exp()).exp()
    outputs = _recur(query, key, x, decay[:, :, None, None], step[:, :, None])
    return (outputs + x * module.D[:, None]).flatten(1)[None]


def _mamba_scan(
    hidden_states: Tensor,
    dt: Tensor,
    rates: Tensor,
    keys: Tensor,
    queries: Tensor,
    D: Tensor | None = None,  # noqa: N803
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    **_: object,
) -> Tensor:
    """One head, with a row for each channel. The operands that change are [1, size, tokens]."""
    x, step, key, query = (each.permute(2, 0, 1) for each in (hidden_states, dt, keys, queries))
    step = step if delta_bias is None else step + delta_bias
    step = functional.softplus(step) if delta_softplus else step
    outputs = _recur(query, key, x, (step[..., None] * rates).exp(), step)
    outputs = (outputs if D is None else outputs + x * D).permute(1, 2, 0)
    return outputs if z is None else outputs * functional.silu(z)


def _diagonal_scan(
    hidden_states: Tensor, recurrent_gate: Tensor, **_: object
) -> tuple[Tensor, None]:
    """`state = gate * state + x` in each channel of [1, tokens, channels], as in an RG-LRU."""
    x, gate = hidden_states.transpose(0, 1), recurrent_gate.transpose(0, 1)
    ones = x.new_ones(x.shape[0], 1, 1)
    return _recur(ones, ones, x, gate[..., None], ones).transpose(0, 1), None


_SCANS: dict[str, Callable[..., Any]] = {
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_scan_forward": _mamba2_scan,
    "mamba_selective_scan": _mamba_scan,
}


@contextmanager
def recurrent_layers(model: PreTrainedModel) -> Iterator[None]:
    diagonal = [module for module in model.modules() if hasattr(module, "_rnn_scan")]
    has_matrices = any(name in file for file in modelling_files(model) for name in _SCANS)
    rollback = _MATRIX_ROLLBACK if has_matrices or diagonal else _CONVOLUTION_ROLLBACK
    convolve = partial(_convolve, rollback)
    padded = [module for module in model.modules() if _is_padded_to_be_causal(module)]
    with (
        replacing(model, {"causal_conv1d_forward": convolve, **_SCANS}),
        overriding("forward", {module: partial(convolve, module) for module in padded}),
        overriding("_rnn_scan", dict.fromkeys(diagonal, _diagonal_scan)),
    ):
        yield


def _is_padded_to_be_causal(module: nn.Module) -> bool:
    """Its caller keeps only as many outputs as there are tokens, and those see no later one."""
    if type(module) is not nn.Conv1d or (module.stride, module.dilation) != ((1,), (1,)):
        return False
    is_depthwise = module.groups == module.in_channels == module.out_channels
    return is_depthwise and module.padding == (module.kernel_size[0] - 1,)
