"""A plain Flower server, but for the line that makes the strategy."""

from flwr.app import ArrayRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg, Strategy
from torch.utils.data import TensorDataset

from digits_app.task import REFERENCE, TEST, build_model, digits
from fedthorn.strategies import Thorn

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    model = build_model()
    strategy: Strategy
    if context.run_config["strategy"] == "fedavg":
        strategy = FedAvg(min_available_nodes=5, fraction_evaluate=0)
    else:
        reference = TensorDataset(*digits()[REFERENCE])
        train = {"lr": 0.1, "steps": 10}  # as the clients do
        strategy = Thorn(model, reference, train=train, min_available_nodes=5, fraction_evaluate=0)

    def evaluate(server_round: int, arrays: ArrayRecord) -> MetricRecord:
        model.load_state_dict(arrays.to_torch_state_dict())
        images, labels = digits()[TEST]
        accuracy = (model.eval()(images).argmax(1) == labels).float().mean().item()
        print(f"round {server_round}: test accuracy {accuracy:.3f}")
        return MetricRecord({"accuracy": accuracy})

    strategy.start(
        grid=grid,
        initial_arrays=ArrayRecord(model.state_dict()),
        num_rounds=int(context.run_config["rounds"]),
        evaluate_fn=evaluate,
    )
