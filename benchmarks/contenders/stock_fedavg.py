"""An app bundle for stock Flower: its `FedAvg`, over clients that add noise to the model."""

from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

# Flower looks for these in the source, and misses them in an assignment of two.
client_app = ClientApp()
server_app = ServerApp()


@client_app.train()
def train(message: Message, context: Context) -> Message:
    (values,) = message.content["arrays"].to_numpy_ndarrays()
    arrays = ArrayRecord([values + np.random.default_rng().random(len(values), np.float32)])
    content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 100})})
    return Message(content, reply_to=message)


@server_app.main()
def main(grid: Grid, context: Context) -> None:
    config, heard = context.run_config, []
    arrays = ArrayRecord([np.random.default_rng().random(config["parameters"], np.float32)])
    strategy = FedAvg(
        fraction_evaluate=0,
        min_train_nodes=config["clients"],
        min_available_nodes=config["clients"],
        train_metrics_aggr_fn=lambda replies, key: heard.append(len(replies)) or MetricRecord(),
    )
    Path(config["folder"], "idle").touch()
    strategy.start(grid, arrays, num_rounds=1)
    if heard == [config["clients"]]:
        Path(config["folder"], "done").touch()
