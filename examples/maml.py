"""Second-order MAML on sine waves (Finn et al., 2017), with `vmap` over the tasks."""

import math

import torch
from torch import Tensor, nn
from tqdm import trange

import ftcheck as ft

Params = dict[str, Tensor]


def network() -> nn.Module:
    # LayerNorm is here on purpose: under torch.func, its derivative in this nest is wrong.
    hidden = lambda inputs: (nn.Linear(inputs, 40), nn.LayerNorm(40), nn.ReLU())
    return nn.Sequential(*hidden(1), *hidden(40), nn.Linear(40, 1))


def sample_tasks(count: int) -> tuple[Tensor, Tensor]:
    """For each wave, ten points to adapt on and ten to be judged on."""
    amplitude, phase = torch.rand(2, count, 1, 1, 1)
    x = 10 * torch.rand(count, 2, 10, 1) - 5
    return x, (0.1 + 4.9 * amplitude) * torch.sin(x + math.pi * phase)


def meta_loss(model: nn.Module, params: Params, x: Tensor, y: Tensor, steps: int = 3) -> Tensor:
    """The mean loss over the tasks, each after its own steps of gradient descent."""

    apply, _, buffers = ft.as_function(model)
    sgd = ft.optim.sgd(0.01)

    def loss(params: Params, x: Tensor, y: Tensor) -> Tensor:
        return (apply(params, buffers, x)[0] - y).square().mean()

    @ft.remat
    def step(params: Params, state: dict, x: Tensor, y: Tensor) -> tuple[Params, dict]:
        updates, state = sgd.update(ft.grad(loss)(params, x, y), state)
        return ft.optim.apply_updates(params, updates), state

    def adapted_loss(x: Tensor, y: Tensor) -> Tensor:
        adapted, state = params, sgd.init(params)
        for _ in range(steps):
            adapted, state = step(adapted, state, x[0], y[0])
        return loss(adapted, x[1], y[1])

    return ft.vmap(adapted_loss)(x, y).mean()


def main(meta_steps: int = 600, tasks: int = 25) -> tuple[float, float]:
    torch.manual_seed(0)
    model, held_out = network(), sample_tasks(200)
    params, optimizer = dict(model.named_parameters()), torch.optim.Adam(model.parameters(), lr=3e-3)
    before = meta_loss(model, params, *held_out).item()
    for _ in (progress := trange(meta_steps, desc="meta-steps")):
        optimizer.zero_grad()
        loss = meta_loss(model, params, *sample_tasks(tasks))
        loss.backward()
        optimizer.step()
        progress.set_postfix(loss=f"{loss.item():.2f}", refresh=False)
    after = meta_loss(model, params, *held_out).item()
    print(f"Error on new waves after three steps: {before:.2f} before meta-training, {after:.2f} after.")
    return before, after


if __name__ == "__main__":
    main()
