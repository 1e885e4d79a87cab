"""The memory of a Hessian-vector product of distilgpt2 on 1,024 tokens, with two kinds of attention.

Hugging Face's "eager" attention writes out the whole matrix of scores. Its default calls
`scaled_dot_product_attention`, which ftcheck takes by chunks of queries.
"""

import time

import language_model
import torch
from measure import MIB, peak_bytes
from torch import Tensor
from torch.func import functional_call

import ftcheck as ft


def measure(attention: str, length: int, name: str) -> tuple[int, float, Tensor]:
    model, block = language_model.load(name)
    model.set_attn_implementation(attention)
    ft.remat_modules(body := model.base_model, block)
    params = {key: p for key, p in body.named_parameters() if "attn" in key}
    tokens = torch.randint(model.config.vocab_size, (length + 1,), generator=torch.Generator().manual_seed(0))

    def loss(params: dict[str, Tensor]) -> Tensor:
        hidden = functional_call(body, params, tokens[None, :-1], {"use_cache": False}).last_hidden_state[0]
        of_a_token = lambda h, target: torch.nn.functional.cross_entropy(model.lm_head(h), target)
        return ft.vmap(of_a_token, chunk_size=64, reduce="mean")(hidden, tokens[1:])  # the logits are 200 MiB

    products = []
    start = time.perf_counter()
    peak = peak_bytes(lambda: products.extend(ft.hvp(loss, params, params).values()))
    return peak, time.perf_counter() - start, torch.cat([product.flatten() for product in products])


def main(length: int = 1024, name: str = language_model.NAME) -> float:
    products = []
    for attention in ("eager", "sdpa"):
        peak, seconds, product = measure(attention, length, name)
        products.append(product)
        print(f"{attention}: {peak / MIB:.0f} MiB, {seconds:.0f} s")
    difference = float((products[0] - products[1]).norm() / products[0].norm())
    print(f"Relative difference: {difference:.1e}")
    return difference


if __name__ == "__main__":
    main()
