"""Each way into FedThorn, with its floor, and its peer if it has one."""

import json
import socket
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path

import torch
from harness import FEDTHORN, contender, launch
from made_inputs import Inputs

from fedthorn.core.config.stored import read_stored
from fedthorn.core.data.splits import load_splits, split_holdout
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.models import build_model

Command = Sequence[object]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
LABELS = {"ill", "cost", "visits", "days", "event", "fever", "cough"}
TORCH = [sys.executable, "-c", "import torch"]
NO_TORCH = [
    sys.executable,
    "-c",
    "import cryptography.x509, numpy, pydantic.main, rich.table, typer",
]
THREE_PLOTS = """
import io, matplotlib.figure
for _ in range(3):
    figure = matplotlib.figure.Figure(layout="constrained")
    figure.subplots().plot(range(50))
    figure.savefig(io.BytesIO(), format="svg")
"""


@dataclass(frozen=True)
class Entry:
    ours: Callable[[], Command]
    """Each call names a new folder for the results."""
    floor: Callable[[], Command]
    """It may need what `ours` has left."""
    peer: Command = ()
    status: int = 0
    key: str = "whole"


class Ways:
    def __init__(self, inputs: Inputs) -> None:
        self.inputs, self._numbers = inputs, count()

    def all(self) -> dict[str, Callable[[], Entry]]:
        """Each is made only when it is asked for."""
        return self._commands() | self._simulations() | self._calls()

    def _commands(self) -> dict[str, Callable[[], Entry]]:
        def entry(floor: Command, *words: object, out: str | None = None, status: int = 0) -> Entry:
            def ours() -> Command:
                return [FEDTHORN, *words, *(["--out", self._new(out)] if out is not None else [])]

            return Entry(ours, lambda: floor, status=status)

        def deployment() -> Entry:
            def ours() -> Command:
                return contender("deployed.py", self._kits, self._new())

            return Entry(ours, lambda: self._bare_run(self._deployed))

        def comparison() -> Entry:
            grid = ["--vary=strategy.name=fedavg,median", "--vary=seed=0,1"]
            words = entry((), "compare", *sets(self._table("ill")), *grid, out="").ours
            return Entry(words, lambda: self._bare_run(self._run, repeats=6))  # with the oracles

        table = self.inputs.table
        return {
            "list": lambda: entry(TORCH, "list"),
            "a scenario's error": lambda: entry(TORCH, "simulate", "--set=train.lr=x", status=2),
            "predict": lambda: entry(
                self._bare("predicting"), "predict", self._run, "--data", table, out=".csv"
            ),
            "predict, beside the import": lambda: entry(
                TORCH, "predict", self._run, "--data", table, out=".csv"
            ),
            "purify": lambda: entry(
                self._bare("distilling"), "purify", self._run, "--max-cost=100", out=""
            ),
            "export": lambda: entry(self._bare("exporting"), "export", self._run, out=".onnx"),
            "report": lambda: entry([sys.executable, "-c", THREE_PLOTS], "report", self._run),
            "status": lambda: entry(NO_TORCH, "status", self._run),
            "compare": comparison,
            "provision": lambda: entry(TORCH, *self._provision(), out=""),
            "keygen": lambda: Entry(lambda: [FEDTHORN, "keygen", self._new()], lambda: NO_TORCH),
            "kits list": lambda: entry(NO_TORCH, "kits", "list", self._kits),
            "check": lambda: entry(TORCH, "check", self._kits / "client-0"),
            "server and client": deployment,
            "verify": lambda: entry(
                NO_TORCH, "verify", self._deployed, "--kit", self._kits / "client-0"
            ),
        }

    def _simulations(self) -> dict[str, Callable[[], Entry]]:
        def entry(keys: dict, peer: Command = (), floor: Command = ()) -> Entry:
            folders: list[Path] = []

            def ours() -> Command:
                folders.append(self._new())
                return [FEDTHORN, "simulate", *sets(keys), "--out", folders[-1]]

            return Entry(ours, lambda: floor or self._bare_run(folders[0]), peer)

        def feature(keys: dict) -> Callable[[], Entry]:
            return lambda: entry(self._table("ill") | keys)

        def images(file: Path, keys: dict) -> Entry:
            return entry(self._federation() | {"data.path": str(file), "rounds": 3} | keys)

        def text(keys: dict, peer: bool = False) -> Entry:
            file = self.inputs.texts
            keys = {"data.path": str(file), "model.name": f"hf:{MINILM}", "model.lora": 4} | keys
            flower = contender("flower_run.py", file, MINILM, 2, "--work=plain_text")
            keys = self._federation() | {"rounds": 2, "train.batch_size": 16} | keys
            return entry(keys, flower if peer else ())

        flower = contender("flower_run.py", "", "mlp", 50, "--work=plain_digits")
        undefended = {"strategy.name": "fedavg", "attack.name": "none", "attack.fraction": 0}
        defaults = {
            key: self._table("ill")[key] for key in ("data.path", "data.label", "data.ignore")
        }
        sections = {"data.text": "description", "data.label": "section"}
        writing = {"data.task": "language-model", "data.text": "description", "rounds": 1}
        writing |= {"model.name": "hf:distilbert/distilgpt2", "data.max_tokens": 32}
        survival = {"data.task": "survival", "data.event": "event"}
        return {
            "the demo": lambda: entry({}, flower, TORCH),
            "the demo with fedavg": lambda: entry(undefended, flower, TORCH),
            "a table with all defaults": lambda: entry(defaults, floor=TORCH),
            "classification": feature({}),
            "regression": lambda: entry(self._table("cost") | {"data.task": "regression"}),
            "counts": lambda: entry(self._table("visits") | {"data.task": "counts"}),
            "survival": lambda: entry(self._table("days", "event") | survival),
            "multi-label": lambda: entry(
                self._table("fever", "cough")
                | {
                    "data.task": "multi-label",
                    "data.classes": ["fever", "cough"],
                    "data.label": None,
                }
            ),
            "images": lambda: images(self.inputs.pictures, {"model.name": "lenet"}),
            "segmentation": lambda: images(self.inputs.masks, {"data.task": "segmentation"}),
            "LoRA on text": lambda: text(sections, peer=True),
            "LoRA on text, with Thorn": lambda: text(sections | {"strategy.name": "thorn"}),
            "a language model": lambda: text(writing),
            "Thorn": feature({"strategy.name": "thorn"}),
            "secure aggregation": feature({"secure.enabled": True}),
            "privacy": feature({"privacy.epsilon": 8}),
            "SCAFFOLD": feature({"train.method": "scaffold"}),
            "personal models": feature({"train.personalise": 100, "federation.holdout": 0.2}),
            "late updates": feature({"federation.late": "use", "federation.quorum": 3}),
            "TensorBoard": feature({"track.to": ["tensorboard"]}),
            "from an earlier run": lambda: feature({"model.from_run": str(self._run)})(),
            "FedTA": feature({"strategy.name": "fedta", "federation.assistants": 2}),
        }

    def _calls(self) -> dict[str, Callable[[], Entry]]:
        def entry(code: str, floor: Callable[[], Command], suffix: str = "") -> Callable[[], Entry]:
            def ours() -> Command:
                names = {"run": self._run, "table": self.inputs.table, "out": self._new(suffix)}
                given = {name: str(path) for name, path in names.items()}
                given["keys"] = self._table("ill")
                return contender("call.py", code.format_map({k: repr(v) for k, v in given.items()}))

            return lambda: Entry(ours, floor, key="work")

        seeds = "compare({keys}, out={out}, vary=dict(seed=[0, 1]))"
        return {
            "api.simulate": entry("simulate({keys}, out={out})", lambda: self._bare_run(self._run)),
            "api.compare": entry(seeds, lambda: self._bare_run(self._run, repeats=4)),
            "api.load_model and predict": entry(
                "load_model({run}).predict({table})", lambda: self._bare("predicting")
            ),
            "api.load_model and score": entry(
                "load_model({run}).score({table})", lambda: self._bare("predicting")
            ),
            "api.purify": entry(
                "purify({run}, out={out}, max_cost=100)", lambda: self._bare("distilling")
            ),
            "api.export": entry(
                "export({run}, out={out})", lambda: self._bare("exporting"), ".onnx"
            ),
        }

    def _federation(self) -> dict:
        keys = {"federation.clients": 4, "strategy.name": "fedavg", "train.epochs": 1}
        return keys | {"rounds": self.inputs.size.rounds, "evaluate_every": self.inputs.size.rounds}

    def _table(self, label: str, *others: str) -> dict:
        data = {"data.path": str(self.inputs.table), "data.label": label}
        return self._federation() | data | {"data.ignore": sorted(LABELS - {label, *others})}

    def _new(self, suffix: str = "") -> Path:
        return self.inputs.folder / f"{next(self._numbers)}{suffix}"

    def _provision(self) -> Command:
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        keys = {"federation.clients": 2, "rounds": self.inputs.size.rows // 1000 + 9}
        keys |= {"strategy.name": "fedavg", "attack.name": "none", "attack.fraction": 0}
        return ["provision", "demo", *sets(keys), "--address", address]

    @cached_property
    def _run(self) -> Path:
        launch([FEDTHORN, "simulate", *sets(self._table("ill")), "--out", out := self._new()])
        return out

    @cached_property
    def _kits(self) -> Path:
        launch([FEDTHORN, *self._provision(), "--out", out := self._new()])
        return out

    @cached_property
    def _deployed(self) -> Path:
        launch(contender("deployed.py", self._kits, out := self._new()))
        return out

    def _bare(self, work: str) -> Command:
        return contender("bare.py", work, self.inputs.table)

    def _bare_run(self, run: Path, repeats: int = 1) -> Command:
        """The clients' training in that run, as plain SGD."""
        scenario = read_stored(run / "scenario.toml")
        splits, train = load_splits(scenario), scenario.train
        model = build_model(scenario.model, splits.schema, scenario.seed)
        learner = Learner.of(model, splits.schema, train)
        shards = enumerate(splits.shards(scenario)[: scenario.federation.per_round])
        sites = (split_holdout(splits.train.subset(rows), scenario, n)[1] for n, rows in shards)
        batches = [batch for site in sites for batch in learner.batches(site, train, 0)]
        work = scenario, splits.schema, batches, [*splits.test.in_order(learner.chunk)]
        # Pickle would copy a whole block for each batch in it.
        torch.save(work, file := self._new())
        return contender("bare.py", "training", file, repeats)


def sets(keys: dict) -> list[str]:
    return [f"--set={key}={json.dumps(value)}" for key, value in keys.items() if value is not None]
