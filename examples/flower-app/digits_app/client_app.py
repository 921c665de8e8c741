"""A plain Flower client. The first few reply with noise."""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from digits_app.task import TRAIN, build_model, digits

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    me, clients = (int(context.node_config[key]) for key in ("partition-id", "num-partitions"))
    images, labels = (part[me::clients] for part in digits()[TRAIN])
    model = build_model()
    model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(10):
        batch = torch.randperm(len(labels))[:32]
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
    if me < int(context.run_config["attackers"]):
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter)

    metrics = MetricRecord({"num-examples": len(labels)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)
