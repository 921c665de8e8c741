"""Small models and data in the forms that users bring."""

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import load_digits
from torch import nn

from fedthorn.api import simulate

FOUR_SITES = {"federation.clients": 4, "data.partition": "iid", "rounds": 6, "train.steps": 20}
ADAM = {"train.optimizer": "adam", "train.lr": 0.02}
TO_THE_OPTIMUM = {"model.name": "linear", "strategy.name": "pooled", "data.reference_size": 0}
TO_THE_OPTIMUM |= {"rounds": 12, "train.batch_size": 4096, "train.lr": 0.3, "train.momentum": 0.9}
WORDS = {"pets": ["cat", "dog", "fish"], "food": ["rice", "soup", "cake"]}
FILLERS = ["a", "the", "some", "nice", "old", "new"]


def run(out, overrides=None, **arguments):
    """Four sites without an attacker, in this process."""
    options = {"engine": "local", "progress": False} | arguments
    return simulate(FOUR_SITES, out=out, overrides=overrides, **options)


def slopes(inputs, values):
    """The coefficients of a linear model, from what it predicts."""
    return np.linalg.lstsq(np.c_[inputs, np.ones(len(inputs))], values)[0][:-1]


class Linear(nn.Linear):
    def __init__(self, inputs=64, outputs=10):
        super().__init__(inputs, outputs)

    def forward(self, pixels):
        return super().forward(pixels.flatten(1))


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(20, 8, sparse=True), nn.Linear(8, 2)

    def forward(self, tokens, mask):
        return self.head((self.words(tokens) * mask[..., None]).sum(1))


def sequences(form, count=400):
    """Three to nine tokens, labelled by whether a 7 is among them."""
    generator, examples = np.random.default_rng(0), []
    for _ in range(count):
        tokens = torch.tensor(generator.integers(1, 12, generator.integers(3, 10)))
        examples.append(form(tokens, torch.ones(len(tokens)), int(7 in tokens)))
    return examples


def phrases(count=240, seed=0):
    generator = np.random.default_rng(seed)
    topics = generator.choice(list(WORDS), count)
    texts = [
        " ".join(
            [*generator.choice(FILLERS, generator.integers(4)), generator.choice(WORDS[topic])]
        )
        for topic in topics
    ]
    return pd.DataFrame({"text": texts, "label": topics})


def tiny_bert(folder, seed=0):
    """A model's folder, as transformers saves it. Gives its name in a scenario."""
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *FILLERS, *WORDS["pets"], *WORDS["food"]]
    vocabulary = {word: number for number, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=len(words), num_hidden_layers=1, initializer_range=0.2, **sizes
    )
    torch.manual_seed(seed)
    transformers.BertModel(config).save_pretrained(folder)
    return f"hf:{folder}"


def digit_pairs(count=600):
    """Two of the digits 0 to 3 side by side: the pictures, which digits show, and their masks."""
    digits = load_digits(n_class=4)
    picks = np.random.default_rng(0).integers(len(digits.target), size=(count, 2))
    pictures = np.concatenate([digits.images[side] for side in picks.T], axis=2)
    shown = np.eye(4, dtype=np.uint8)[digits.target[picks]].max(1)
    masks = np.digitize(pictures, [4, 12]).astype(np.uint8)
    return (15 * pictures).astype(np.uint8), shown, masks
