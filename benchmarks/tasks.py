"""Survival, counts and a language model, beside lifelines, scikit-learn and plain transformers."""

import argparse
import logging
import math
import runpy
import tempfile
import time
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from fedthorn.api import load_model, simulate

EXAMPLE = Path(__file__).parents[1] / "examples" / "language-model"
SEEDS = range(10, 15)
LINEAR = {"model.name": "linear", "federation.clients": 5, "rounds": 30, "evaluate_every": 30}
TO_THE_OPTIMUM = LINEAR | {"strategy.name": "pooled", "data.reference_size": 0, "train.lr": 0.5}
TO_THE_OPTIMUM |= {"train.batch_size": 4096, "train.momentum": 0.9}
FLIPPING = {"attack.name": "label-flip", "attack.fraction": 0.4}
RULES = {
    "pooled": {"strategy.name": "pooled"},
    "fedavg": {"strategy.name": "fedavg"},
    "thorn": {},
    "fedavg, two sites flip": FLIPPING | {"strategy.name": "fedavg"},
    "thorn, two sites flip": FLIPPING,
}


def run(folder, scenario, overrides=None, **data):
    out = Path(tempfile.mkdtemp(dir=folder)) / "run"
    return simulate(scenario, overrides=overrides, out=out, engine="local", progress=False, **data)


def slopes(inputs, values):
    return np.linalg.lstsq(np.c_[inputs, np.ones(len(inputs))], values)[0][:-1]


def by_rule(folder, scenario, table):
    for name, changes in RULES.items():
        found = [run(folder, scenario, changes | {"seed": n}, data=table).summary for n in SEEDS]
        values = [one[one["metric"]] for one in found]
        wronged = sum(len({*one["flagged"]} - {*one["attackers"]}) for one in found)
        print(f"  {name}: {np.mean(values):.4f} {np.round(values, 3)}; {wronged} honest flagged")


def survival(folder):
    from lifelines import CoxPHFitter, datasets

    tables = {"rossi": ("week", "arrest"), "gbsg2": ("time", "cens")}
    for name, (duration, event) in tables.items():
        table = pd.get_dummies(getattr(datasets, f"load_{name}")(), drop_first=True, dtype=float)
        keys = {"data.label": duration, "data.event": event}
        test = table.sample(frac=0.2, random_state=0)
        train = table.drop(test.index)
        train = train[~train.apply(tuple, axis=1).isin(test.apply(tuple, axis=1))]
        theirs = CoxPHFitter().fit(train, duration, event)
        model = load_model(run(folder, TO_THE_OPTIMUM | keys, data=train, test=test))
        ours = slopes(test[theirs.params_.index], model.predict(test)["prediction"])
        gap = (abs(ours - theirs.params_) / theirs.standard_errors_).max()
        print(f"{name}: the coefficients differ by at most {gap:.2g} standard errors")
        by_rule(folder, LINEAR | keys, table)


def counts(folder):
    from sklearn.linear_model import PoissonRegressor
    from sklearn.metrics import mean_poisson_deviance
    from statsmodels.datasets import randhie

    table, keys = randhie.load_pandas().data, {"data.label": "mdvis", "train.loss": "poisson"}
    inputs = table.columns.drop("mdvis")
    # A person's years are neighbours and often equal, so the cut is by place.
    train, test = table[:4000], table[4000:6000]
    test = test[~test.apply(tuple, axis=1).isin(train.apply(tuple, axis=1))]
    theirs = PoissonRegressor(alpha=0, solver="newton-cholesky").fit(train[inputs], train.mdvis)
    done = run(folder, TO_THE_OPTIMUM | keys, {"train.lr": 0.2}, data=train, test=test)
    ours = slopes(test[inputs], np.log(load_model(done).predict(test)["prediction"]))
    deviance = mean_poisson_deviance(test.mdvis, theirs.predict(test[inputs]))
    print(f"randhie: the coefficients differ by at most {abs(ours - theirs.coef_).max():.2g}")
    print(f"  deviance {done.summary['deviance']:.4f}, and scikit-learn's {deviance:.4f}")
    by_rule(folder, LINEAR | keys | {"train.schedule": "cosine"}, table)


def language_model(folder):
    import peft
    from transformers import AutoModelForCausalLM, AutoTokenizer

    runpy.run_path(str(EXAMPLE / "make_data.py"))["main"](EXAMPLE / "data")
    scenario = tomllib.loads((file := EXAMPLE / "scenario.toml").read_text())
    name, most = scenario["model"]["name"].removeprefix("hf:"), scenario["data"]["max_tokens"]
    tokenizer = AutoTokenizer.from_pretrained(name)
    end = tokenizer.eos_token_id

    def encoded(part):
        for prompt, answer in pd.read_csv(EXAMPLE / "data" / f"{part}.csv").to_numpy():
            given, wanted = tokenizer.encode(f"{prompt}\n"), [*tokenizer.encode(answer), end]
            given = [end, *given[-max((most - 1) // 2, most - 1 - len(wanted)) :]]
            yield (given + wanted)[:most], ([-100] * len(given) + wanted)[:most]

    def loss_of(model, rows):
        ids, labels = (
            torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, one)], True, filler)
            for one, filler in zip(zip(*rows, strict=True), (end, -100), strict=True)
        )
        loss = model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=labels).loss
        return loss, int((labels != -100).sum())

    train, test = list(encoded("train")), sorted(encoded("test"), key=lambda row: len(row[0]))

    @torch.no_grad()
    def perplexity(model):
        parts = [loss_of(model.eval(), test[n : n + 20]) for n in range(0, len(test), 20)]
        return math.exp(sum(loss * count for loss, count in parts) / sum(n for _, n in parts))

    torch.manual_seed(0)
    rank = scenario["model"]["lora"]
    lora = peft.LoraConfig(r=rank, lora_alpha=2 * rank, task_type="CAUSAL_LM", fan_in_fan_out=True)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(name), lora)
    print(f"untuned: {perplexity(model):.2f}", flush=True)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3, weight_decay=0)
    steps = scenario["rounds"] * scenario["train"]["steps"]
    size = scenario["federation"]["clients"] * scenario["train"]["batch_size"]
    for rows in torch.randperm(len(train))[: steps * size].view(steps, size):
        optimizer.zero_grad()
        loss_of(model.train(), [train[row] for row in rows])[0].backward()
        optimizer.step()
    print(f"plain transformers, {steps} steps of {size}: {perplexity(model):.2f}", flush=True)

    noise, shuffling = (
        {"attack.name": n, "attack.fraction": 0.25} for n in ("gaussian", "wrong-label")
    )
    runs = {
        "thorn": {},
        "thorn, informed": noise | {"strategy.informed": True},
        "thorn, noise": noise,
        "thorn, shuffled answers": shuffling,
        "fedavg": {"strategy.name": "fedavg"},
        "fedavg, shuffled answers": shuffling | {"strategy.name": "fedavg"},
    }
    for title, changes in runs.items():
        started, done = time.process_time(), run(folder, file, changes)
        summary, seconds = done.summary, time.process_time() - started
        theirs = [c for r in done.rounds for c in r["clients"] if c["id"] in summary["attackers"]]
        weights = [round(one["weight"], 2) for one in theirs]
        print(
            f"{title}: {summary['perplexity']:.2f} in {seconds:.0f} s; flagged {summary['flagged']}"
            f" of {summary['attackers']}, whose weights were {weights}",
            flush=True,
        )
        if title == "thorn":
            base = AutoModelForCausalLM.from_pretrained(name)
            loaded = peft.PeftModel.from_pretrained(base, done.folder / "adapter")
            print(f"  its adapter in peft: {perplexity(loaded):.2f}", flush=True)


if __name__ == "__main__":
    parts = {"survival": survival, "counts": counts, "language-model": language_model}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        parts[parser.parse_args().part](scratch)
