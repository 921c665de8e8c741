"""How much of a GPU the server and each worker need, worked out on the CPU."""

import numpy as np
import torch
from torch import Tensor, nn

from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.topology import topology_of
from fedthorn.core.data.examples import Examples
from fedthorn.core.data.sources import ArraySource
from fedthorn.core.scratch import round_bytes
from fedthorn.core.training.learner import GPU_CHUNK
from fedthorn.core.training.outputs import run_model
from fedthorn.core.training.weights import Layout
from fedthorn.simulation.engines.cluster import GpuNeed
from fedthorn.simulation.together import could_train_together

CONTEXT_BYTES = 1 << 30
"""What CUDA itself and its libraries' workspaces take."""
COPIES = 6
"""Weights, gradients, two of Adam's moments, FedProx's anchor, and a model for scoring."""


def gpu_need(scenario: Scenario, model: nn.Module, examples: Examples, references: int) -> GpuNeed:
    """The server holds the round's updates, and takes gradients on its reference set at once."""
    batch, layout = scenario.train.batch_size, Layout.of(model)
    server = gpu_bytes(model, examples, max(batch, min(references, GPU_CHUNK)))
    return GpuNeed(
        worker=gpu_bytes(model, examples, batch),
        server=server + round_bytes(layout.bytes, topology_of(scenario).members_per_round),
        one_suffices=could_train_together(scenario, examples.schema, layout),
    )


def gpu_bytes(model: nn.Module, examples: Examples, batch_size: int) -> int:
    kept: dict[int, int] = {}

    def keep(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, nn.Parameter) and not isinstance(tensor._base, nn.Parameter):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    inputs, _ = examples.batch(np.zeros(2, np.int64))
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        run_model(model, inputs)
    # Training keeps every activation and its gradient. Scoring keeps two, of a larger batch.
    training = batch_size * sum(kept.values())
    scoring = GPU_CHUNK * max(kept.values(), default=0)
    resident = examples.source.values.nbytes if isinstance(examples.source, ArraySource) else 0
    weights = sum(parameter.nbytes for parameter in model.parameters())
    return CONTEXT_BYTES + resident + COPIES * weights + max(training, scoring)
