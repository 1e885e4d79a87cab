"""Small stock models with a padded batch, and the forms in which researchers differentiate them."""

# ruff: noqa: C408

import pytest
import torch
from torch.func import functional_call

import ftcheck as ft

TEXT = dict(vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
DECODER = dict(TEXT, num_key_value_heads=2, use_cache=False, pad_token_id=0, bos_token_id=1, eos_token_id=2)
IMAGE = dict(image_size=16, num_labels=3)
CAUSAL, MASKED = "AutoModelForCausalLM", "AutoModelForMaskedLM"
SEQ2SEQ, CLASSIFIER = "AutoModelForSeq2SeqLM", "AutoModelForImageClassification"
BART = dict(encoder_layers=1, decoder_layers=1, encoder_attention_heads=2, decoder_attention_heads=2)

TRANSFORMERS = {
    "llama": (CAUSAL, DECODER),
    "gpt2": (
        CAUSAL,
        dict(vocab_size=32, n_embd=16, n_layer=1, n_head=2, use_cache=False, bos_token_id=1, eos_token_id=2),
    ),
    "qwen3": (CAUSAL, dict(DECODER, head_dim=8)),
    "gemma2": (CAUSAL, dict(DECODER, head_dim=8, sliding_window=3)),
    "gpt_neox": (CAUSAL, DECODER),
    "opt": (CAUSAL, dict(DECODER, ffn_dim=16, word_embed_proj_dim=16)),
    "bert": (MASKED, TEXT),
    "roberta": (MASKED, TEXT),
    "distilbert": (MASKED, dict(vocab_size=32, dim=16, hidden_dim=16, n_layers=1, n_heads=2)),
    "t5": (
        SEQ2SEQ,
        dict(
            vocab_size=32,
            d_model=16,
            d_kv=8,
            d_ff=16,
            num_layers=1,
            num_heads=2,
            decoder_start_token_id=0,
            use_cache=False,
        ),
    ),
    "bart": (
        SEQ2SEQ,
        dict(BART, vocab_size=32, d_model=16, encoder_ffn_dim=16, decoder_ffn_dim=16, use_cache=False),
    ),
    "mixtral": (CAUSAL, dict(DECODER, num_local_experts=4)),
    "qwen3_moe": (
        CAUSAL,
        dict(DECODER, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8, head_dim=8),
    ),
    "mamba": (CAUSAL, dict(vocab_size=32, hidden_size=16, state_size=4, num_hidden_layers=1, use_cache=False)),
    "vit": (CLASSIFIER, dict(TEXT, **IMAGE, patch_size=8)),
    "resnet": (CLASSIFIER, dict(IMAGE, embedding_size=8, hidden_sizes=[8], depths=[1])),
    "convnext": (CLASSIFIER, dict(IMAGE, num_stages=1, hidden_sizes=[8], depths=[1])),
}
TIMM = {
    "vit_tiny_patch16_224": dict(img_size=16, patch_size=8, embed_dim=12, depth=1),
    "resnet10t": dict(channels=(8, 8, 8, 8), stem_width=8),
    "convnext_atto": dict(dims=(8,) * 4, depths=(1,) * 4, patch_size=1),
    "swin_tiny_patch4_window7_224": dict(img_size=16, window_size=2, embed_dim=6, depths=(2,), num_heads=(2,)),
}


def build(name, lora=False, train=False):
    """The trainable weights, a batch, and the loss as a function of both."""
    torch.manual_seed(0)
    images = dict(pixel_values=torch.randn(2, 3, 16, 16), labels=torch.tensor([0, 2]))
    if name in TIMM:
        timm = pytest.importorskip("timm")
        model, batch = timm.create_model(name, num_classes=3, **TIMM[name]), images
    else:
        transformers = pytest.importorskip("transformers")
        auto, sizes = TRANSFORMERS[name]
        model = getattr(transformers, auto).from_config(transformers.AutoConfig.for_model(name, **sizes))
        ids, mask = torch.randint(3, 32, (2, 6)), torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
        text = dict(input_ids=ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100))
        batch = images if auto == CLASSIFIER else text
    if lora:
        peft = pytest.importorskip("peft")
        is_target = lambda name, layer: (
            (type(layer).__name__ in ("Linear", "Conv1D") or getattr(layer, "kernel_size", None) == (3, 3))
            and not name.endswith(("out_proj", "dt_proj"))
        )
        targets = [name for name, layer in model.named_modules() if is_target(name, layer)][:2]
        config = peft.LoraConfig(
            r=2, target_modules=targets, init_lora_weights=False, fan_in_fan_out=name == "gpt2"
        )
        model = peft.get_peft_model(model, config)
    model.train(train)

    def loss(params, batch):
        if name in TIMM:
            logits = functional_call(model, params, batch["pixel_values"])
            return torch.nn.functional.cross_entropy(logits, batch["labels"])
        return functional_call(model, params, (), batch).loss

    return {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}, batch, loss


def as_a_batch(example):
    return {key: value[None] for key, value in example.items()}


def two_steps(gradient, loss, params, batch):
    for _ in range(2):
        gradients = gradient(loss)(params, batch)
        params = {name: params[name] - 0.01 * gradients[name] for name in params}
    return loss(params, batch)


FORMS = {
    "grad": ft.grad,
    "vmap(grad)": lambda loss: ft.vmap(ft.grad(lambda p, example: loss(p, as_a_batch(example))), (None, 0)),
    "hvp": lambda loss: lambda p, batch: ft.hvp(lambda p: loss(p, batch), p, p),
    "meta": lambda loss: ft.grad(lambda p, batch: two_steps(ft.grad, loss, p, batch)),
}


def by_plain_autograd(form, loss, params, batch):
    def gradient(loss):
        def run(params, batch):
            found = torch.autograd.grad(
                loss(params, batch), [*params.values()], create_graph=True, materialize_grads=True
            )
            return dict(zip(params, found))

        return run

    leaves = {name: p.clone().requires_grad_() for name, p in params.items()}
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        if form == "vmap(grad)":
            rows = [gradient(loss)(leaves, {key: x[i : i + 1] for key, x in batch.items()}) for i in range(2)]
            return {name: torch.stack([row[name] for row in rows]) for name in params}
        outer = {
            "grad": loss,
            "hvp": lambda p, batch: sum(
                (g * params[name]).sum() for name, g in gradient(loss)(p, batch).items()
            ),
            "meta": lambda p, batch: two_steps(gradient, loss, p, batch),
        }
        return gradient(outer[form])(leaves, batch)
