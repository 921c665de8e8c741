"""The floors of whole commands: the least that a program on the same libraries must do.

Each is timed from launch to exit, and tells its `work`, which leaves out the import of torch.
"""

import atexit
import gc
import io
import multiprocessing
import os
import pickle
import sys
import time

# The floors get the command's settings of the garbage collector and the allocator.
gc.set_threshold(*gc.get_threshold()[:2], 200)
atexit.register(gc.freeze)

import torch  # noqa: E402
from harness import tell  # noqa: E402

from fedthorn.core.training.process import keep_freed_memory  # noqa: E402

CORES = len(os.sched_getaffinity(0))


def training(file: str, repeats: str = "1") -> None:
    """A run's steps on ready batches, dealt to the cores, and one pass over its test set."""
    from fedthorn.core.training.learner import Learner
    from fedthorn.core.training.models import build_model

    scenario, schema, batches, test = torch.load(file, weights_only=False)
    learner = Learner.of(build_model(scenario.model, schema, 0), schema, scenario.train)
    steps = batches * scenario.rounds * int(repeats)
    step = (_private_step if scenario.privacy.epsilon else _plain_step)(learner)

    def work(core: int) -> None:
        learner.start_training()
        for batch in steps[core::CORES]:
            step(*batch)
        learner.start_scoring()
        with torch.no_grad():
            for inputs, _ in test[core::CORES]:
                learner.forward(inputs)

    _on_each_core(work)


def training_on_mnist(folder: str, steps: str) -> None:
    """So many steps of `mlp`, dealt to the cores, from reading the files to the test score."""
    from contenders import plain

    (images, labels), model = plain.mnist(folder), plain.network("mlp")
    parameters = list(model.parameters())

    def work(core: int) -> None:
        for rows in torch.randint(len(labels), (int(steps) // CORES, plain.BATCH)):
            _descend(
                torch.nn.functional.cross_entropy(model(images[rows]), labels[rows]), parameters
            )

    _on_each_core(work)
    model(plain.mnist(folder, "t10k")[0])


def _on_each_core(work) -> None:
    context = multiprocessing.get_context("fork")
    forks = [context.Process(target=work, args=[core]) for core in range(CORES)]
    for fork in forks:
        fork.start()
    for fork in forks:
        fork.join()
        assert fork.exitcode == 0


def _descend(loss: torch.Tensor, parameters: list[torch.Tensor]) -> None:
    slopes = torch.autograd.grad(loss, parameters)
    with torch.no_grad():
        torch._foreach_add_(parameters, slopes, alpha=-1e-4)


def _plain_step(learner):
    return lambda *batch: _descend(learner.loss_on(*batch), learner.trained)


def _private_step(learner):
    import opacus

    model = opacus.GradSampleModule(learner.model)
    optimizer = opacus.optimizers.DPOptimizer(
        torch.optim.SGD(model.parameters(), 1e-4),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        expected_batch_size=32,
    )

    def step(inputs: torch.Tensor, labels: torch.Tensor) -> None:
        optimizer.zero_grad()
        learner.loss(model(inputs), labels).backward()
        optimizer.step()

    return step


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
    keep_freed_memory()
    started = time.perf_counter()
    globals()[sys.argv[1]](*sys.argv[2:])
    tell(work=time.perf_counter() - started)
