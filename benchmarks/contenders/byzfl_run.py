"""The experiment of `whole_run.py` on ByzFL's own clients, attack and server, with every core."""

import sys

import byzfl
import torch
from contenders import plain
from harness import tell
from torch.utils.data import DataLoader, TensorDataset

folder, rounds = sys.argv[1], int(sys.argv[2])
common = {
    "model_name": "fc_mnist",  # the same 784-100-10 network as our mlp
    "device": "cpu",
    "optimizer_name": "SGD",
    "learning_rate": 0.05,
    "weight_decay": 0.0,
    "milestones": [],
    "learning_rate_decay": 1.0,
}
images, labels = plain.mnist(folder)
shards = zip(images.chunk(10), labels.chunk(10), strict=True)
clients = [
    byzfl.Client(
        common
        | {"loss_name": "NLLLoss", "LabelFlipping": False, "nb_labels": 10, "momentum": 0.0}
        | {"training_dataloader": DataLoader(TensorDataset(*shard), plain.BATCH, shuffle=True)}
        | {"store_per_client_metrics": False}
    )
    for shard in list(shards)[:7]
]
attackers = byzfl.ByzantineClient({"name": "Gaussian", "f": 3, "parameters": {}})
server = byzfl.Server(
    common
    | {"aggregator_info": {"name": "TrMean", "parameters": {"f": 3}}, "pre_agg_list": []}
    | {"test_loader": DataLoader(TensorDataset(*plain.mnist(folder, "t10k")), 500)}
)
for _ in range(rounds):
    for client in clients:
        client.set_model_state(server.get_dict_parameters())
        client.compute_model_update(plain.STEPS)
    with torch.no_grad():
        uploads = [client.get_flat_parameters() for client in clients]
        server.update_model_with_weights(uploads + attackers.apply_attack(uploads))
tell(accuracy=server.compute_test_accuracy())
