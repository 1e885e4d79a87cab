"""Recurrent layers in elementary ops, with the signatures of `torch.lstm` and `torch.lstm_cell`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ftcheck._rules.branches import is_mapped
from ftcheck._torch import functorch, overrides
from ftcheck._torch.backends import onednn_has_bfloat16
from ftcheck._util.sites import user_site
from ftcheck._util.state import is_under_autocast
from ftcheck.errors import RematError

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


def _sweep(
    cell: Cell,
    xs: Tensor,
    sizes: list[int] | None,
    state: State,
    weights: State,
    has_biases: bool,
    reverse: bool,
) -> tuple[Tensor, State]:
    """`sizes` are those of a packed sequence, in which each step has only the first so many examples."""
    bias_x, bias_h = weights[2:4] if has_biases else (None, None)
    projection, order = weights[4 if has_biases else 2 :], slice(None, None, -1 if reverse else 1)
    projected, outputs = F.linear(xs, weights[0], bias_x), []
    for from_input in (projected.unbind() if sizes is None else projected.split(sizes))[order]:
        is_whole = len(from_input) == len(state[0])
        live = state if is_whole else [part[: len(from_input)] for part in state]
        hidden, *rest = cell(from_input, F.linear(live[0], weights[1], bias_h), live)
        live = [F.linear(hidden, *projection) if projection else hidden, *rest]
        outputs.append(live[0])
        pairs = zip(live, state, strict=True)
        state = live if is_whole else [torch.cat([new, old[len(new) :]]) for new, old in pairs]
    return (torch.stack if sizes is None else torch.cat)(outputs[order]), state


def _is_autocast_whole(cell: Cell, input: Tensor, fits_onednn: bool) -> bool:
    """Whether torch would run one kernel, cuDNN's or oneDNN's, with all results in autocast's dtype."""
    if not is_under_autocast(input) or input.dtype is torch.float64:
        return False
    has_onednn = input.is_cpu and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    if has_onednn and cell is _lstm_cell and fits_onednn:
        return input.dtype is torch.float32 or (input.dtype is torch.bfloat16 and onednn_has_bfloat16())
    return input.is_cuda


def _network(cell: Cell) -> Callable[..., Any]:
    def run(input: Tensor, *arguments: Any) -> Any:
        sizes, batch_first = None, False
        if is_packed(arguments):
            batch_sizes, hx, params, has_biases, num_layers, dropout, train, bidirectional = arguments
            with functorch.down_to(0):
                sizes = functorch.data_of(batch_sizes).tolist()
        else:
            hx, params, has_biases, num_layers, dropout, train, bidirectional, batch_first = arguments
        starts = list(
            zip(*(tensor.unbind() for tensor in ([hx] if isinstance(hx, Tensor) else hx)), strict=True)
        )
        xs, size = input.transpose(0, 1) if batch_first else input, len(params) // len(starts)
        ends: list[State] = []
        for layer in range(num_layers):
            xs, outputs = F.dropout(xs, dropout, train and layer > 0), []
            for reverse in (False, True)[: 1 + bidirectional]:
                k = len(ends)
                weights = params[k * size : (k + 1) * size]
                output, end = _sweep(cell, xs, sizes, starts[k], weights, has_biases, reverse)
                outputs.append(output)
                ends.append(end)
            xs = torch.cat(outputs, -1)
        results = xs.transpose(0, 1) if batch_first else xs, *map(torch.stack, zip(*ends, strict=True))
        if not _is_autocast_whole(
            cell, input, fits_onednn=size % 2 == 0 and sizes is None
        ):  # odd with a projection
            return results
        return tuple(result.to(torch.get_autocast_dtype(input.device.type)) for result in results)

    return run


def is_packed(arguments: Sequence[Any]) -> bool:
    """Whether a layer's arguments after its input are those of the overload for a packed sequence."""
    return not isinstance(arguments[2], bool)


def pack(input: Tensor, lengths: Tensor, batch_first: bool) -> Any:
    """torch's kernel packs the positions of the elements, which can then be gathered under any transform."""
    if is_mapped(lengths):
        raise RematError(
            f"vmap: the lengths of the sequences that are packed at {user_site()} differ between examples, so "
            "the packed shapes would too. Use a padded batch with a mask."
        )
    with functorch.down_to(0):
        positions = torch.arange(input.shape[0] * input.shape[1], device="cpu").view(input.shape[:2])
        order, batch_sizes = overrides.pack_padded(positions, functorch.data_of(lengths), batch_first)
    return input.flatten(0, 1).index_select(0, order.to(input.device)), batch_sizes


def pad(data: Tensor, batch_sizes: Tensor, batch_first: bool, padding_value: float, total_length: int) -> Any:
    """Likewise. The padding is one more row."""
    with functorch.down_to(0):
        positions, sizes = torch.arange(len(data), device="cpu"), functorch.data_of(batch_sizes)
        order, lengths = overrides.pad_packed(positions, sizes, batch_first, len(data), total_length)
    padding = torch.full((1, *data.shape[1:]), padding_value, dtype=data.dtype, device=data.device)
    return torch.cat([data, padding])[order.to(data.device)], lengths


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
