"""Pretrained models and the further tasks, each beside training on the pooled data.

The runs stay in --out, so a second call only does what is missing.
"""

import argparse
import runpy
from pathlib import Path

import numpy as np
import pyarrow.parquet
import torch

from fedthorn.api import simulate
from fedthorn.core.data.named import load_named
from fedthorn.core.data.splits import load_splits
from fedthorn.core.resolver import load_scenario

EXAMPLE = Path(__file__).parents[1] / "examples" / "text"
FOUR_SITES = {"federation.clients": 4, "data.partition": "iid", "strategy.name": "fedavg"}
NOISE = {"strategy.name": "thorn", "attack.name": "gaussian", "attack.fraction": 0.25}


def run(out: Path, scenario: Path | dict, changes: dict | None = None) -> dict:
    options = {"engine": "local", "resume": True, "progress": False}
    summary = simulate(scenario, overrides=changes, out=out, **options).summary
    print(f"{out.name}: {summary['metric']} {summary[summary['metric']]:.3f}", flush=True)
    return summary


def text(out: Path, data: Path) -> None:
    if not (file := out / "packages.csv").exists():
        runpy.run_path(str(EXAMPLE / "make_data.py"))["main"](file)
    scenario, own = EXAMPLE / "scenario.toml", {"data.path": file}
    run(out / "text-fedavg", scenario, own)
    print(f"text, plain transformers: {plain_transformers(out / 'text-fedavg'):.3f}", flush=True)
    flipping = own | {"attack.name": "label-flip", "attack.fraction": 0.25}
    for rule in ("oracle", "median"):
        run(out / f"text-flipped-{rule}", scenario, flipping | {"strategy.name": rule})


def plain_transformers(folder: Path) -> float:
    """The same model, adapters, optimiser and number of passes, on all four sites' texts."""
    import peft
    import transformers

    scenario = load_scenario(folder / "scenario.toml")
    splits, name = load_splits(scenario), scenario.model.name.removeprefix("hf:")
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = peft.get_peft_model(
        transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=6),
        peft.LoraConfig(task_type="SEQ_CLS", r=4, lora_alpha=8),
    ).train()
    optimizer = torch.optim.AdamW(model.parameters(), scenario.train.lr, weight_decay=0)
    for _ in range(scenario.rounds):
        for positions in torch.randperm(len(splits.train)).split(scenario.train.batch_size):
            texts, labels = splits.train.batch(positions.numpy())
            optimizer.zero_grad()
            tokens = tokenizer(texts, padding=True, return_tensors="pt")
            model(**tokens, labels=labels).loss.backward()
            optimizer.step()
    texts, labels = next(splits.test.in_order(len(splits.test)))
    with torch.no_grad():
        logits = model.eval()(**tokenizer(texts, padding=True, return_tensors="pt")).logits
    return (logits.argmax(1) == labels).float().mean().item()


def images(out: Path, data: Path) -> None:
    """The first 2,000 training and 1,000 test images of CIFAR-10, as files in folders."""
    for part, count in [("train", 2000), ("test", 1000)]:
        table = pyarrow.parquet.read_table(next(data.rglob(f"{part}*.parquet")))
        for number, row in enumerate(table.slice(0, count).to_pylist()):
            (folder := out / "cifar" / part / str(row["label"])).mkdir(parents=True, exist_ok=True)
            (folder / f"{number}.jpg").write_bytes(row["img"]["bytes"])
    scenario = FOUR_SITES | {"model.name": "timm:resnet18.a1_in1k", "model.train": "head"}
    scenario |= {"data.path": out / "cifar/train", "data.test": out / "cifar/test"}
    run(out / "head", scenario | {"rounds": 30, "train.epochs": 2, "data.reference_size": 0})
    print(f"head, a linear probe: {linear_probe(out / 'cifar'):.3f}", flush=True)


def linear_probe(folder: Path) -> float:
    import timm
    from sklearn.linear_model import LogisticRegressionCV
    from torchvision.datasets import ImageFolder

    body = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(body))

    @torch.no_grad()
    def features(part: str) -> tuple[np.ndarray, list[int]]:
        pictures = ImageFolder(folder / part, prepare)
        batches = torch.utils.data.DataLoader(pictures, batch_size=16)
        return torch.cat([body(batch) for batch, _ in batches]).numpy(), pictures.targets

    probe = LogisticRegressionCV(Cs=[0.1, 1, 10], cv=3, max_iter=1000)
    return probe.fit(*features("train")).score(*features("test"))


def tasks(out: Path, data: Path) -> None:
    """Two MNIST digits side by side: which digits show, and which pixels are even or odd ones."""
    digits, _ = load_named("mnist", data)
    pixels = digits.source.values[:8000, 0].reshape(4000, 2, 28, 28)
    labels = digits.labels[:8000].reshape(4000, 2)
    masks = (pixels > 127) * (1 + labels % 2)[..., None, None].astype(np.uint8)
    pictures, masks = (np.concatenate([one[:, 0], one[:, 1]], axis=2) for one in (pixels, masks))
    np.savez(out / "multi-label.npz", x=pictures, y=np.eye(10, dtype=np.uint8)[labels].max(1))
    np.savez(out / "segmentation.npz", x=pictures[:2000, ::2, ::2], y=masks[:2000, ::2, ::2])

    common = FOUR_SITES | {"rounds": 40, "train.optimizer": "adam", "train.lr": 0.003}
    for task, model in [("multi-label", "lenet"), ("segmentation", "unet")]:
        scenario = common | {"data.path": out / f"{task}.npz", "data.task": task}
        scenario |= {"model.name": model, "train.batch_size": 16}
        run(out / f"{task}-fedavg", scenario)
        run(out / f"{task}-pooled", scenario | {"strategy.name": "pooled"})
        run(out / f"{task}-thorn-noise", scenario | NOISE)


if __name__ == "__main__":
    parts = {"text": text, "images": images, "tasks": tasks}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, default="data", help="with MNIST and CIFAR-10's Parquet"
    )
    parser.add_argument("--out", type=Path, default="runs/finetuning")
    parser.add_argument("--only", choices=parts)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    for name in [options.only] if options.only else parts:
        parts[name](options.out.resolve(), options.data)
