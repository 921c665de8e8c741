"""Flower's SecAgg+ in its own simulation, with clients that send back what they get.

The shares and the threshold are those of Flower's example `flower-secure-aggregation`.
"""

import sys

import numpy as np
from flwr.app import Context
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import Grid, ServerApp
from flwr.simulation import run_simulation
from harness import since_launch, tell_rounds

clients, parameters, rounds = map(int, sys.argv[1:])


class Idle(NumPyClient):
    def fit(self, parameters: list, config: dict) -> tuple:
        return parameters, 100, {}


client_app = ClientApp(lambda context: Idle().to_client(), mods=[secaggplus_mod])
server_app = ServerApp()


@server_app.main()
def main(grid: Grid, context: Context) -> None:
    ends = []

    def merge_metrics(replies: list) -> dict:
        assert len(replies) == clients
        ends.append(since_launch())
        return {}

    strategy = FedAvg(
        fraction_evaluate=0,
        min_fit_clients=clients,
        min_available_clients=clients,
        initial_parameters=ndarrays_to_parameters([np.zeros(parameters, np.float32)]),
        fit_metrics_aggregation_fn=merge_metrics,
    )
    workflow = DefaultWorkflow(SecAggPlusWorkflow(num_shares=3, reconstruction_threshold=2))
    workflow(grid, LegacyContext(context, ServerConfig(num_rounds=rounds), strategy))
    tell_rounds(ends)


resources = {"client_resources": {"num_cpus": 1, "num_gpus": 0}}
run_simulation(server_app, client_app, clients, backend_config=resources)
