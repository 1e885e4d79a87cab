"""What the language-model examples share: a pretrained model with remat, and a few sentences."""

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.func import functional_call

NAME = "distilbert/distilgpt2"

COOKING = [
    "Melt the butter in a wide pan, add the sliced onions and stir until they turn soft and golden.",
    "Whisk the eggs with a pinch of salt, then pour them into the hot pan and lower the heat at once.",
    "Bring a large pot of water to the boil, add the pasta and cook it for about nine minutes in all.",
    "Chop the garlic finely and fry it in olive oil for a minute before you add the crushed tomatoes.",
    "Rub the chicken with salt and pepper, and roast it in a hot oven until the skin is crisp and brown.",
    "Fold the flour into the beaten eggs and sugar, pour the batter into a tin and bake for half an hour.",
]
FINANCE = [
    "The central bank left interest rates unchanged, and bond yields fell for the third day in a row.",
    "Shares of the company dropped sharply after it warned that profits would miss forecasts this year.",
    "Investors moved money out of growth funds as inflation data came in higher than most had expected.",
    "The merger, which still needs the approval of regulators, values the smaller firm at two billion.",
]


def load(name: str = NAME) -> tuple[nn.Module, type[nn.Module]]:
    """The model, frozen and without dropout, and the class of its blocks."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    blocks = max((module for module in model.modules() if isinstance(module, nn.ModuleList)), key=len)
    return model.eval().requires_grad_(False), type(blocks[0])


def encode(sentences: list[str], length: int, name: str = NAME) -> Tensor:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return torch.tensor([ids[:length] for ids in tokenizer(sentences)["input_ids"]])


def losses(model: nn.Module, params: dict[str, Tensor], tokens: Tensor) -> Tensor:
    """The mean next-token loss of each row."""
    logits = functional_call(model, params, tokens[:, :-1], {"use_cache": False}).logits
    return (
        F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")
        .view(len(tokens), -1)
        .mean(1)
    )
