"""A plain Flower simulation, given every core, with the data and model cached in its actors."""

import sys
from importlib import import_module

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from harness import since_launch, tell_rounds

folder, model, rounds, idle = *sys.argv[1:3], int(sys.argv[3]), "--idle" in sys.argv
work = next((word.removeprefix("--work=") for word in sys.argv if "--work=" in word), "plain")
plain = import_module(f"contenders.{work}")
client_app, server_app = ClientApp(), ServerApp()


@client_app.train()
def train(message: Message, context: Context) -> Message:
    arrays = message.content["arrays"]
    if not idle:
        client = int(context.node_config["partition-id"])
        arrays = ArrayRecord(plain.train(arrays.to_torch_state_dict(), client, folder, model))
    content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 600})})
    return Message(content, reply_to=message)


@server_app.main()
def main(grid: Grid, context: Context) -> None:
    ends = []

    def merge_metrics(replies: list, key: str) -> MetricRecord:
        assert len(replies) == plain.SAMPLED
        ends.append(since_launch())
        return MetricRecord()

    strategy = FedAvg(
        fraction_train=plain.SAMPLED / plain.CLIENTS,
        fraction_evaluate=0,
        min_train_nodes=plain.SAMPLED,
        min_available_nodes=plain.CLIENTS,
        train_metrics_aggr_fn=merge_metrics,
    )
    strategy.start(grid, ArrayRecord(plain.initial(model)), rounds)
    if len(ends) > 2:
        tell_rounds(ends)


resources = {"client_resources": {"num_cpus": 1, "num_gpus": 0}}
run_simulation(server_app, client_app, plain.CLIENTS, backend_config=resources)
