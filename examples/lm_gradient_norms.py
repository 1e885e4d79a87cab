"""Per-sample gradient norms of a pretrained language model, as for clipping or for finding odd data."""

import language_model as lm
import torch
from torch import Tensor
from tqdm import tqdm

import ftcheck as ft


def main(length: int = 16, batch: int = 4, sentences: list[str] | None = None) -> Tensor:
    model, block = lm.load()
    ft.remat_modules(model, block)
    params = dict(model.named_parameters())
    texts = sentences or [*lm.COOKING, *lm.FINANCE, "purple seven of the and quickly nine under if green " * 2]

    def gradient_norm(tokens: Tensor) -> Tensor:
        gradients = ft.grad(lambda params: lm.losses(model, params, tokens[None])[0])(params)
        return torch.stack([gradient.norm() for gradient in gradients.values()]).norm()

    # Only the norms leave the vmap, so one batch of gradients is alive at a time.
    batches = tqdm(lm.encode(texts, length).split(batch), desc="batches")
    norms = torch.cat([ft.vmap(gradient_norm)(tokens) for tokens in batches])
    for norm, text in sorted(zip(norms.tolist(), texts, strict=True), reverse=True):
        print(f"{norm:7.2f}  {text[:70]}...")
    return norms


if __name__ == "__main__":
    main()
