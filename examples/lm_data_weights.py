"""Meta-learn data weights for fine-tuning a pretrained language model through several Adam steps.

The training set mixes recipes with financial news, and the validation set has only recipes. The
gradient of the validation loss, taken through the fine-tuning, shows which sentences help.
"""

from collections.abc import Callable
from functools import partial, reduce

import language_model as lm
import torch
import torchopt
from measure import MIB, peak_bytes
from torch import Tensor
from tqdm import trange

import ftcheck as ft

Params = dict[str, Tensor]


def python_loop(step: Callable) -> Callable:
    return lambda init, xs: (reduce(lambda carry, x: step(carry, x)[0], xs, init), None)


def main(
    steps: int = 3, meta_steps: int = 4, length: int = 16, sentences: int = 4
) -> tuple[Tensor, dict[str, int]]:
    model, block = lm.load()
    texts = [*lm.COOKING[:sentences], *lm.FINANCE[:sentences]]
    train, validation = lm.encode(texts, length), lm.encode(lm.COOKING[4:], length)
    start = {name: p.detach() for name, p in model.named_parameters() if p.dim() == 1}  # biases and gains
    # Without eps_root, Adam's square root has an infinite slope where a gradient is zero.
    adam = torchopt.adam(lr=2e-3, eps_root=1e-8)

    def objective(grad: Callable, loop: Callable) -> Callable[[Tensor], Tensor]:
        def loss(params: Params, weights: Tensor) -> Tensor:
            return lm.losses(model, params, train) @ weights

        def step(carry: tuple[Params, object], weights: Tensor) -> tuple[tuple[Params, object], None]:
            params, state = carry
            updates, state = adam.update(grad(loss)(params, weights), state, inplace=False)
            return (torchopt.apply_updates(params, updates, inplace=False), state), None

        run = loop(step)

        def validation_loss(scores: Tensor) -> Tensor:
            (params, _), _ = run((start, adam.init(start)), scores.softmax(0).expand(steps, -1))
            return lm.losses(model, params, validation).mean()

        return validation_loss

    scores = torch.zeros(len(texts))
    # torch.func has no second derivative of fused attention, and gets the written-out form.
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        peaks = {
            "torch.func": peak_bytes(lambda: torch.func.grad(objective(torch.func.grad, python_loop))(scores))
        }

    ft.remat_modules(model, block, jit="eager")
    ours = objective(ft.grad, lambda step: partial(ft.scan, ft.jit(step)))
    optimizer = torch.optim.Adam([scores], lr=0.3)
    ft.grad(ours)(scores)  # the first call captures the blocks and the step
    peaks["ftcheck"] = peak_bytes(lambda: ft.grad(ours)(scores))
    for _ in (progress := trange(meta_steps, desc="meta-steps")):
        value, scores.grad = ft.value_and_grad(ours)(scores)
        optimizer.step()
        progress.set_postfix(validation_loss=f"{value:.3f}")

    for weight, text in zip(scores.softmax(0), texts, strict=True):
        print(f"{weight:.3f}  {text[:70]}...")
    print(
        "Peak memory of one meta-gradient:",
        ", ".join(f"{name} {size / MIB:.0f} MiB" for name, size in peaks.items()),
    )
    return scores.softmax(0), peaks


if __name__ == "__main__":
    main()
