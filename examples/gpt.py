"""A small GPT, and the text that it trains on."""

import re
import sysconfig
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

END_OF_FILE = 256
VOCABULARY = 1021
CONTEXT = 64
BATCH = 32
_VALIDATION_INTERVAL = 20  # one sequence in this many is held out
_VALIDATION_BATCHES = 16


class Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.mix = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        # Not scaled_dot_product_attention: at this size its backward takes a third of a step on a CPU.
        future = torch.ones(CONTEXT, CONTEXT, dtype=torch.bool, device=x.device).triu(1)
        scores = (q * q.shape[-1] ** -0.5 @ k.mT).masked_fill(future, -torch.inf)
        attended = scores.softmax(-1) @ v
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.relu(self.up(self.mlp_norm(x))).square())


class GPT(nn.Module):
    def __init__(self, width: int = 128, depth: int = 2, heads: int = 4) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(torch.randn(CONTEXT, width) * 0.02)
        self.layers = nn.Sequential(*(Layer(width, heads) for _ in range(depth)))
        self.norm = nn.RMSNorm(width)
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, text: Tensor) -> Tensor:
        """The loss of predicting each token of `text` from those before it."""
        x = self.layers(self.tokens(text[:, :-1]) + self.positions)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1).float(), text[:, 1:].flatten())


def tokenize(documents: list[bytes]) -> list[int]:
    """The most frequent words and indents are one token each. All other text is one token per byte."""
    split = [re.findall(rb" ?\w+|\n *|.", document) for document in documents]
    counts = Counter(word for words in split for word in words if len(word) > 1)
    common = counts.most_common(VOCABULARY - END_OF_FILE - 1)
    known = {word: (token,) for token, (word, _) in enumerate(common, END_OF_FILE + 1)}
    tokens: list[int] = []
    for words in split:
        tokens += (token for word in words for token in known.get(word, word))
        tokens.append(END_OF_FILE)
    return tokens


@dataclass(frozen=True)
class Text:
    """Sequences of `CONTEXT + 1` tokens, one a row."""

    training: Tensor
    validation: Tensor

    @classmethod
    def read(cls, file: Path | None, device: torch.device) -> "Text":
        """Reads one file, or the top-level modules of Python's standard library."""
        files = [file] if file else sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        tokens = torch.tensor(tokenize([path.read_bytes() for path in files]))
        count = len(tokens) // (CONTEXT + 1)
        if count < _VALIDATION_INTERVAL:
            raise ValueError(
                f"{file} has {len(tokens)} tokens, and {_VALIDATION_INTERVAL * (CONTEXT + 1)} are needed"
            )
        sequences = tokens[: count * (CONTEXT + 1)].view(count, -1)
        sequences = sequences[torch.randperm(count, generator=torch.Generator().manual_seed(0))].to(device)
        held_out = count // _VALIDATION_INTERVAL
        # Full batches only, so that validation needs one compiled graph.
        rows = torch.arange(_VALIDATION_BATCHES * BATCH, device=device) % held_out
        return cls(sequences[held_out:], sequences[rows])
