"""distilgpt2 as a plain PyTorch model, for the trainer and its readers."""

import hashlib
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn import functional

VOCABULARY = 50257
POSITIONS = 1024
WIDTH = 768
HEAD_WIDTH = 64
LAYERS = 6


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(WIDTH)
        self.ln_2 = nn.LayerNorm(WIDTH)
        self.query = nn.Linear(WIDTH, WIDTH)
        self.key = nn.Linear(WIDTH, WIDTH)
        self.value = nn.Linear(WIDTH, WIDTH)
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.ln_1(x)
        query, key, value = (
            layer(normed).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.ln_2(x)), approximate="tanh"))


class Gpt2(nn.Module):  # type: ignore[misc]
    """Its weights are left unset. Those of the embedding and of the head are tied."""

    def __init__(self) -> None:
        super().__init__()
        with torch.device("meta"):
            self.wte = nn.Embedding(VOCABULARY, WIDTH)
            self.wpe = nn.Embedding(POSITIONS, WIDTH)
            self.h = nn.ModuleList(Block() for _ in range(LAYERS))
            self.ln_f = nn.LayerNorm(WIDTH)
            self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.to_empty(device="cpu")
        self.head.weight = self.wte.weight

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """The loss in predicting each next token."""
        x = self.wte(tokens) + self.wpe(torch.arange(tokens.shape[1]))
        for block in self.h:
            x = block(x)
        logits = self.head(self.ln_f(x[:, :-1]))
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def pretrained(folder: Path | None) -> Gpt2:
    """From the model.safetensors in `folder`, or else from Hugging Face."""
    if folder is None:
        from huggingface_hub import hf_hub_download

        folder = Path(hf_hub_download("distilbert/distilgpt2", "model.safetensors")).parent
    saved = load_file(folder / "model.safetensors")
    saved = {name.removeprefix("transformer."): it for name, it in saved.items()}
    layers = {
        "attn.c_attn": ["query", "key", "value"],
        "attn.c_proj": ["mix"],
        "mlp.c_fc": ["up"],
        "mlp.c_proj": ["down"],
    }
    for index in range(LAYERS):
        for theirs, ours in layers.items():
            for kind in ("weight", "bias"):
                # The file has each matrix transposed, and the first three as one.
                parts = saved[f"h.{index}.{theirs}.{kind}"].t().chunk(len(ours))
                for name, part in zip(ours, parts, strict=True):
                    saved[f"h.{index}.{name}.{kind}"] = part
    saved["head.weight"] = saved["wte.weight"]
    model = Gpt2()
    model.load_state_dict({name: saved[name] for name in model.state_dict()})
    return model


def digest(model: Any) -> str:
    """Of every byte of every weight. With a sharded model, all its ranks must call this."""
    total = hashlib.sha256()
    with torch.no_grad():
        for weight in model.parameters():
            whole = weight.full_tensor() if isinstance(weight, DTensor) else weight
            total.update(whole.detach().contiguous().numpy())
    return total.hexdigest()
