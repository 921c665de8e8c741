"""Four sites that tune LoRA adapters with plain transformers, for one pass over their texts."""

import csv
from functools import cache
from pathlib import Path

import peft
import torch
import transformers

CLIENTS = SAMPLED = 4
BATCH, SECTIONS, TRAINING_SHARE = 16, 6, 0.7


@cache
def network(name: str) -> tuple[torch.nn.Module, transformers.PreTrainedTokenizerBase]:
    torch.set_num_threads(1)
    body = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, num_labels=SECTIONS
    )
    model = peft.get_peft_model(body, peft.LoraConfig(task_type="SEQ_CLS", r=4, lora_alpha=8))
    return model.train(), transformers.AutoTokenizer.from_pretrained(name)


def initial(name: str) -> dict:
    return peft.get_peft_model_state_dict(network(name)[0])


def train(state: dict, client: int, file: str, name: str) -> dict:
    rows = list(csv.DictReader(Path(file).read_text().splitlines()))
    sections, own = sorted({row["section"] for row in rows}), rows[client::CLIENTS]
    model, tokenizer = network(name)
    peft.set_peft_model_state_dict(model, state)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3, weight_decay=0)
    for places in torch.randperm(len(own))[: round(TRAINING_SHARE * len(own))].split(BATCH):
        batch = [own[place] for place in places]
        tokens = tokenizer([row["description"] for row in batch], padding=True, return_tensors="pt")
        labels = torch.tensor([sections.index(row["section"]) for row in batch])
        optimizer.zero_grad()
        model(**tokens, labels=labels).loss.backward()
        optimizer.step()
    return peft.get_peft_model_state_dict(model)
