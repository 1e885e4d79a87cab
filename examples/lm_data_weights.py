"""Find corrupted training sentences by a meta-gradient through AdamW steps of LoRA on a pretrained model.

Some sentences have their words shuffled. Each gets a weight in the training loss, and the validation loss
after fine-tuning is differentiated with respect to those weights. That is one capture, under a budget.
"""

import random

import language_model as lm
import peft
import torch
import torch.nn.functional as F
from measure import MIB, peak_bytes
from torch import Tensor
from tqdm import trange

import ftcheck as ft

Params = dict[str, Tensor]


def shuffled(sentence: str) -> str:
    words = sentence.split()
    return " ".join(random.Random(0).sample(words, len(words)))


def main(
    steps: int = 8, meta_steps: int = 5, length: int = 16, sentences: int = 4, budget: str = "300MiB"
) -> tuple[Tensor, int]:
    """Returns the weights, those of the clean sentences first, and the peak of one meta-gradient."""
    torch.manual_seed(0)
    clean = lm.COOKING[:sentences]
    texts = [*clean, *map(shuffled, clean)]
    train, validation = lm.encode(texts, length), lm.encode(lm.COOKING[4:], length)
    lora = peft.LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True)
    apply, start, buffers = ft.as_function(peft.get_peft_model(lm.load()[0], lora).eval())
    # At its first steps Adam sees little more than each gradient's sign, which eps_root smooths.
    adamw = ft.optim.chain(ft.optim.clip_by_global_norm(1.0), ft.optim.adamw(2e-3, eps_root=1e-6))

    def losses(params: Params, tokens: Tensor) -> Tensor:
        logits = apply(params, buffers, tokens[:, :-1], use_cache=False)[0].logits
        of_tokens = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")
        return of_tokens.view(len(tokens), -1).mean(1)

    def validation_loss(scores: Tensor) -> Tensor:
        weights = scores.softmax(0)

        def step(carry: tuple[Params, tuple], _: None) -> tuple[tuple[Params, tuple], None]:
            params, state = carry
            gradients = ft.grad(lambda params: losses(params, train) @ weights)(params)
            updates, state = adamw.update(gradients, state, params)
            return (ft.optim.apply_updates(params, updates), state), None

        (params, _), _ = ft.scan(step, (start, adamw.init(start)), length=steps)
        return losses(params, validation).mean()

    meta_gradient, scores = ft.jit(ft.value_and_grad(validation_loss), budget=budget), torch.zeros(len(texts))
    optimizer = torch.optim.Adam([scores], lr=0.3)
    for _ in (progress := trange(meta_steps, desc="meta-steps")):
        value, scores.grad = meta_gradient(scores)
        optimizer.step()
        progress.set_postfix(validation_loss=f"{value:.3f}")

    for weight, text in zip(scores.softmax(0), texts, strict=True):
        print(f"{weight:.3f}  {text[:70]}...")
    peak = peak_bytes(lambda: meta_gradient(scores))
    print(f"One meta-gradient through {steps} steps peaks at {peak / MIB:.0f} MiB, with a budget of {budget}.")
    return scores.softmax(0), peak


if __name__ == "__main__":
    main()
