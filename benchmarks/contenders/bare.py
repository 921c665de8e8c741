"""The floors of ways_in: the least that a program on the same libraries must do.

Each is timed from launch to exit, and tells its `work`, which leaves out the import of torch.
"""

import io
import multiprocessing
import os
import pickle
import sys
import time
from pathlib import Path

import torch
from harness import tell


def training(file: str, repeats: str = "1") -> None:
    """A run's steps on ready batches, dealt to the cores, and one pass over its test set."""
    from fedthorn.core.training.learner import Learner
    from fedthorn.core.training.models import build_model

    scenario, schema, batches, test = pickle.loads(Path(file).read_bytes())
    learner = Learner.of(build_model(scenario.model, schema, 0), schema, scenario.train)
    steps, cores = batches * scenario.rounds * int(repeats), len(os.sched_getaffinity(0))

    def work(core: int) -> None:
        learner.start_training()
        for batch in steps[core::cores]:
            slopes = torch.autograd.grad(learner.loss_on(*batch), learner.trained)
            with torch.no_grad():
                torch._foreach_add_(learner.trained, slopes, alpha=-1e-4)
        learner.start_scoring()
        with torch.no_grad():
            for inputs, _ in test[core::cores]:
                learner.forward(inputs)

    forks = [
        multiprocessing.get_context("fork").Process(None, work, args=[n]) for n in range(cores)
    ]
    for fork in forks:
        fork.start()
    for fork in forks:
        fork.join()
        assert fork.exitcode == 0


def _table(file: str) -> tuple[torch.Tensor, torch.nn.Module]:
    import numpy as np
    import pyarrow.csv

    columns = [one for one in pyarrow.csv.read_csv(file).columns if one.type == "double"]
    layers = torch.nn.Linear(len(columns), 100), torch.nn.ReLU(), torch.nn.Linear(100, 2)
    values = np.stack([one.to_numpy() for one in columns], 1, dtype=np.float32)
    return torch.from_numpy(values), torch.nn.Sequential(*layers)


def reading(file: str) -> None:
    _table(file)


@torch.no_grad()
def predicting(file: str) -> None:
    import pyarrow.csv

    rows, model = _table(file)
    chances = pyarrow.table([*model(rows).softmax(1).T.numpy()], names=["no", "yes"])
    pyarrow.csv.write_csv(chances, io.BytesIO())


def distilling(file: str) -> None:
    rows, teacher = _table(file)
    student = pickle.loads(pickle.dumps(teacher))
    optimizer = torch.optim.Adam(student.parameters())
    for places in torch.randint(len(rows), (2500, 128)):
        with torch.no_grad():
            taught = teacher(rows[places]).softmax(1)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(student(rows[places]), taught).backward()
        optimizer.step()


def exporting(file: str) -> None:
    import onnxruntime

    rows, model = _table(file)
    program = torch.onnx.export(model.eval(), (rows[:2],), dynamo=True)
    onnxruntime.InferenceSession(program.model_proto.SerializeToString())


if __name__ == "__main__":
    torch.set_num_threads(1)  # more gain nothing on such layers
    started = time.perf_counter()
    globals()[sys.argv[1]](*sys.argv[2:])
    tell(work=time.perf_counter() - started)
