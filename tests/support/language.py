"""A tiny GPT-2, questions that it can learn, and its perplexity in plain transformers."""

import math

import numpy as np
import pandas as pd
import torch

SOUNDS = {"cat": "meow", "dog": "woof", "cow": "moo", "owl": "hoot", "bee": "buzz", "ram": "baa"}
FILLERS = ["old", "young", "big", "small", "sad", "glad", "wet", "dry", "red", "grey"]
END = "<|endoftext|>"


def questions(count=400, seed=0):
    generator = np.random.default_rng(seed)
    animals = generator.choice(list(SOUNDS), count)
    asked = [
        " ".join([*generator.choice(FILLERS, generator.integers(2, 6)), one]) for one in animals
    ]
    return pd.DataFrame(
        {"question": asked, "answer": [f"{SOUNDS[one]} it says" for one in animals]}
    )


def tiny_gpt2(folder, **sizes):
    """With random weights, as transformers saves it. Gives its name in a scenario."""
    import tokenizers
    import transformers

    learner = tokenizers.ByteLevelBPETokenizer()
    texts = questions().to_numpy().ravel()
    learner.train_from_iterator(texts, 400, special_tokens=[END], show_progress=False)
    backend = tokenizers.Tokenizer.from_str(learner.to_str())
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END)
    tokenizer.save_pretrained(folder)
    small = {
        "vocab_size": len(tokenizer),
        "n_embd": 32,
        "n_layer": 1,
        "n_head": 2,
        "n_positions": 64,
    }
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **small | sizes)
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return f"hf:{folder}"


@torch.no_grad()
def plain_perplexity(model, tokenizer, prompts, answers):
    """One text at a time, by the model's own loss."""
    total, count, end = 0.0, 0, tokenizer.eos_token_id
    for prompt, answer in zip(prompts, answers, strict=True):
        given = [end, *(tokenizer.encode(f"{prompt}\n") if prompt else [])]
        wanted = [*tokenizer.encode(answer), end]
        ids, labels = torch.tensor([given + wanted]), torch.tensor([[-100] * len(given) + wanted])
        total += model.eval()(input_ids=ids, labels=labels).loss.item() * len(wanted)
        count += len(wanted)
    return math.exp(total / count)
