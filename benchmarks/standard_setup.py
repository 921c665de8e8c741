"""The `byzfl` preset beside ByzFL's own clients, attacks and server, on the same shards."""

import argparse
import tempfile
from pathlib import Path

import byzfl
import torch
from torch.utils.data import DataLoader, TensorDataset

from fedthorn.core.config.scenario import Scenario
from fedthorn.core.data.examples import Examples
from fedthorn.core.data.splits import load_splits
from fedthorn.core.resolver import load_scenario
from fedthorn.simulation.presets import PRESETS
from fedthorn.simulation.run import simulate

ATTACKS = {"alie-tuned": "Optimal_ALittleIsEnough", "ipm-tuned": "Optimal_InnerProductManipulation"}


def loader(examples: Examples, batch_size: int) -> DataLoader:
    dataset = TensorDataset(*next(examples.in_order(len(examples))))
    return DataLoader(dataset, batch_size, shuffle=True)


def on_byzfl(scenario: Scenario) -> float:
    torch.manual_seed(scenario.seed)
    splits, train, attackers = load_splits(scenario), scenario.train, scenario.attackers(1)
    common = {
        "model_name": "fc_mnist",  # the same 784-100-10 network as our mlp
        "device": "cpu",
        "optimizer_name": "SGD",
        "learning_rate": train.lr / (1 - train.momentum),
        "weight_decay": train.weight_decay,
        "milestones": [],
        "learning_rate_decay": 1.0,
    }
    client = {"loss_name": "NLLLoss", "LabelFlipping": False, "nb_labels": 10}
    client |= {"momentum": train.momentum, "store_per_client_metrics": False}
    clients = [
        byzfl.Client(
            common
            | client
            | {"training_dataloader": loader(splits.train.subset(rows), train.batch_size)}
        )
        for number, rows in enumerate(splits.shards(scenario))
        if number not in attackers
    ]
    f = {"f": len(attackers)}
    defence = {
        "aggregator_info": {"name": "TrMean", "parameters": f},
        "pre_agg_list": [{"name": "NNM", "parameters": f}],
    }
    server = byzfl.Server(common | defence | {"test_loader": loader(splits.test, 500)})
    liars = byzfl.ByzantineClient(
        f | {"name": ATTACKS[scenario.attack.name], "parameters": defence | f}
    )
    for _ in range(scenario.rounds):
        for one in clients:
            one.set_model_state(server.get_dict_parameters())
            one.compute_gradients()
        momenta = [one.get_flat_gradients_with_momentum() for one in clients]
        forged = liars.apply_attack([one.numpy() for one in momenta])  # far quicker on NumPy
        server.update_model_with_gradients([*momenta, *map(torch.from_numpy, forged)])
    return server.compute_test_accuracy()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="data", help="where MNIST is, or goes")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    for attack in ATTACKS:
        pairs = [f"data.dir={options.data}", f"attack.name={attack}", *options.set]
        scenario = load_scenario(PRESETS["byzfl"], pairs)
        with tempfile.TemporaryDirectory() as out:
            ours = simulate(scenario, Path(out), engine="local")["accuracy"]
        print(f"{attack}: {ours:.1%}, ByzFL {on_byzfl(scenario):.1%}", flush=True)
