"""The `private` preset at three budgets, beside plain Opacus, and under attack.

It writes the tables of privacy.md beside it. Finished runs are kept in --out, and not done again.
"""

import argparse
import copy
import re
from functools import partial
from pathlib import Path

import numpy as np
import opacus
import torch
from joblib import Memory, Parallel, delayed
from torch.utils.data import DataLoader, TensorDataset

from fedthorn import api
from fedthorn.core.data.splits import load_splits
from fedthorn.core.privacy.accounting import steps_for
from fedthorn.core.resolver import load_scenario
from fedthorn.core.training.models import build_model
from fedthorn.simulation.presets import PRESETS

DOCS = Path(__file__).with_name("privacy.md")
BUDGETS, ATTACKS = (1.0, 3.0, 8.0), ("gaussian", "label-flip")


def ours(out: Path, data: Path, rule: str, epsilon: float = 3.0, attack: str = "none") -> dict:
    keys = {"data.dir": data, "privacy.epsilon": epsilon, "attack.fraction": 0.4}
    folder = out / f"{rule}-{epsilon:g}-{attack}"
    options = {"engine": "local", "resume": True, "progress": False}
    return api.simulate(
        "private", out=folder, overrides=keys, rule=rule, attack=attack, **options
    ).summary


def plain_opacus(data: Path, epsilon: float) -> dict:
    """Opacus's own engine, loader and optimiser in a bare FedAvg loop, with our noise."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    scenario = load_scenario(PRESETS["private"], [f"data.dir={data}", f"privacy.epsilon={epsilon}"])
    splits, train = load_splits(scenario), scenario.train
    model, sites = build_model(scenario.model, splits.schema, scenario.seed), []
    for shard in splits.shards(scenario):
        own = copy.deepcopy(model)
        sites.append(
            opacus.PrivacyEngine().make_private(
                module=own,
                optimizer=torch.optim.SGD(own.parameters(), train.lr),
                data_loader=DataLoader(TensorDataset(*splits.train.batch(shard)), train.batch_size),
                noise_multiplier=steps_for(
                    scenario.privacy, train, len(shard), scenario.rounds
                ).noise,
                max_grad_norm=scenario.privacy.clip,
            )
        )
    for number in range(1, scenario.rounds + 1):
        for own, optimizer, loader in sites:
            optimizer.param_groups[0]["lr"] = train.in_round(number, scenario.rounds).lr
            with torch.no_grad():
                for theirs, shared in zip(own.parameters(), model.parameters(), strict=True):
                    theirs.copy_(shared)
            for _, (inputs, labels) in zip(range(train.steps), loader, strict=False):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(own(inputs), labels).backward()
                optimizer.step()
        with torch.no_grad():
            each = (own.parameters() for own, _, _ in sites)
            for shared, *theirs in zip(model.parameters(), *each, strict=True):
                shared.copy_(torch.stack(theirs).mean(0))
    inputs, labels = splits.test.batch(np.arange(len(splits.test)))
    return {"accuracy": float((model(inputs).argmax(1) == labels).float().mean())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default="data", help="where MNIST is, or goes")
    parser.add_argument("--out", type=Path, default="runs/privacy")
    options = parser.parse_args()
    run, plain = (
        partial(ours, options.out, options.data),
        Memory(options.out, verbose=0).cache(plain_opacus),
    )
    jobs = {("plain", one): partial(plain, options.data, one) for one in BUDGETS}
    jobs |= {
        (rule, one): partial(run, rule, one) for rule in ("fedavg", "thorn") for one in BUDGETS
    }
    jobs |= {
        (rule, one): partial(run, rule, attack=one)
        for rule in ("fedavg", "thorn")
        for one in ATTACKS
    }
    jobs["oracle", "any"] = partial(run, "oracle", attack="gaussian")
    done = dict(zip(jobs, Parallel(-1)(delayed(job)() for job in jobs.values()), strict=True))

    def cells(*keys: tuple) -> str:
        return " | ".join(f"{100 * done[key]['accuracy']:.1f}" for key in keys)

    def flags(summary: dict) -> str:
        guilty, flagged = set(summary["attackers"]), set(summary["flagged"])
        return f"{len(flagged & guilty)} of {len(guilty)} | {len(flagged - guilty)}"

    budgets = [
        "| Epsilon | Spent | Plain Opacus | fedavg | thorn | Sites flagged |",
        "|---" * 6 + "|",
    ]
    for one in BUDGETS:
        figures, thorn = cells(("plain", one), ("fedavg", one), ("thorn", one)), done["thorn", one]
        spent = thorn["privacy"]["epsilon"]
        budgets.append(f"| {one:g} | {spent:.3f} | {figures} | {len(thorn['flagged'])} |")
    attacks = [
        "| Attack | fedavg | thorn | oracle | Attackers flagged | Honest ones |",
        "|---" * 6 + "|",
    ]
    for one in ATTACKS:
        figures = cells(("fedavg", one), ("thorn", one), ("oracle", "any"))
        attacks.append(f"| {one} | {figures} | {flags(done['thorn', one])} |")
    page = DOCS.read_text()
    for name, rows in {"budgets": budgets, "attacks": attacks}.items():
        print(table := "\n".join(rows), end="\n\n")
        page = re.sub(f"(<!-- {name} -->\n).*?(<!-- end -->)", rf"\1{table}\n\2", page, flags=re.S)
    DOCS.write_text(page)


if __name__ == "__main__":
    main()
