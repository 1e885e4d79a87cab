"""Recurrent layers in elementary ops, with the signatures of `torch.lstm` and `torch.lstm_cell`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ftcheck._torch.backends import onednn_has_bfloat16
from ftcheck._util.state import is_under_autocast

State = Sequence[Tensor]
Cell = Callable[[Tensor, Tensor, State], State]  # from the input's and the hidden state's projections


def _lstm_cell(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    keep, forget, candidate, show = (from_input + from_hidden).chunk(4, -1)
    memory = forget.sigmoid() * state[1] + keep.sigmoid() * candidate.tanh()
    return show.sigmoid() * memory.tanh(), memory


def _gru_cell(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    (reset_x, update_x, new_x), (reset_h, update_h, new_h) = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
    new = (new_x + (reset_x + reset_h).sigmoid() * new_h).tanh()
    return (new + (update_x + update_h).sigmoid() * (state[0] - new),)


def _sweep(cell: Cell, xs: Tensor, state: State, weights: State, has_biases: bool) -> tuple[Tensor, State]:
    bias_x, bias_h = weights[2:4] if has_biases else (None, None)
    projection = weights[4 if has_biases else 2 :]
    outputs = []
    for from_input in F.linear(xs, weights[0], bias_x).unbind():
        hidden, *rest = cell(from_input, F.linear(state[0], weights[1], bias_h), state)
        state = [F.linear(hidden, *projection) if projection else hidden, *rest]
        outputs.append(state[0])
    return torch.stack(outputs), state


def _is_autocast_whole(cell: Cell, input: Tensor, has_projections: bool) -> bool:
    """Whether torch would run one kernel, cuDNN's or oneDNN's, with all results in autocast's dtype."""
    if not is_under_autocast(input) or input.dtype is torch.float64:
        return False
    has_onednn = input.is_cpu and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    if has_onednn and cell is _lstm_cell and not has_projections:
        return input.dtype is torch.float32 or (input.dtype is torch.bfloat16 and onednn_has_bfloat16())
    return input.is_cuda


def _network(cell: Cell) -> Callable[..., Any]:
    def run(
        input: Tensor,
        hx: Tensor | State,
        params: State,
        has_biases: bool,
        num_layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> Any:
        if not isinstance(has_biases, bool):  # the overload for a PackedSequence
            return NotImplemented
        starts = list(
            zip(*(tensor.unbind() for tensor in ([hx] if isinstance(hx, Tensor) else hx)), strict=True)
        )
        xs, size = input.transpose(0, 1) if batch_first else input, len(params) // len(starts)
        ends: list[State] = []
        for layer in range(num_layers):
            xs, outputs = F.dropout(xs, dropout, train and layer > 0), []
            for backwards in (False, True)[: 1 + bidirectional]:
                k = len(ends)
                weights = params[k * size : (k + 1) * size]
                output, end = _sweep(cell, xs.flip(0) if backwards else xs, starts[k], weights, has_biases)
                outputs.append(output.flip(0) if backwards else output)
                ends.append(end)
            xs = torch.cat(outputs, -1)
        results = xs.transpose(0, 1) if batch_first else xs, *map(torch.stack, zip(*ends, strict=True))
        if not _is_autocast_whole(cell, input, has_projections=size % 2 == 1):
            return results
        return tuple(result.to(torch.get_autocast_dtype(input.device.type)) for result in results)

    return run


def _one_step(cell: Cell) -> Callable[..., Any]:
    def run(
        input: Tensor,
        hx: Tensor | State,
        w_ih: Tensor,
        w_hh: Tensor,
        b_ih: Tensor | None = None,
        b_hh: Tensor | None = None,
    ) -> Any:
        state = [hx] if isinstance(hx, Tensor) else hx
        result = cell(F.linear(input, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)
        return result[0] if isinstance(hx, Tensor) else tuple(result)

    return run


_CELLS: dict[str, Cell] = {
    "lstm": _lstm_cell,
    "gru": _gru_cell,
    "rnn_tanh": lambda from_input, from_hidden, _: [(from_input + from_hidden).tanh()],
    "rnn_relu": lambda from_input, from_hidden, _: [(from_input + from_hidden).relu()],
}
FORMS: dict[Callable[..., Any], Callable[..., Any]] = {
    **{getattr(torch, name): _network(cell) for name, cell in _CELLS.items()},
    **{getattr(torch, f"{name}_cell"): _one_step(cell) for name, cell in _CELLS.items()},
}
