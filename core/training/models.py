"""Building the model that a scenario names."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor, nn

from fedthorn.core.config.catalog import MODELS, is_pretrained, short_name
from fedthorn.core.config.extras import missing_packages
from fedthorn.core.config.from_run import start_file
from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.sections import ModelSettings
from fedthorn.core.config.settings import Problems
from fedthorn.core.config.topology import topology_of
from fedthorn.core.data.earlier import Earlier
from fedthorn.core.data.inputs import Inputs
from fedthorn.core.data.matching import Match
from fedthorn.core.data.schema import Schema
from fedthorn.core.errors import InputError
from fedthorn.core.generators import seeded_globals
from fedthorn.core.hubs.base import Network, open_hub
from fedthorn.core.seeds import derive
from fedthorn.core.training.chances import READER, Reader, reader_of
from fedthorn.core.training.finetuning import ADAPTED_PREFIX, fine_tuned
from fedthorn.core.training.growing import Growth
from fedthorn.core.training.heads import last_defined, last_run
from fedthorn.core.training.layers import HEAD
from fedthorn.core.training.outputs import run_model
from fedthorn.core.training.precision import widen
from fedthorn.core.training.randomness import torch_generator
from fedthorn.core.training.weight_files import load_weights, read_weights_file


def build_model(settings: ModelSettings, schema: Schema, seed: int) -> nn.Module:
    """Every party builds the same starting weights, so frozen layers need never be sent."""
    if problems := list(missing_packages(settings)):
        raise Problems(*problems)
    file, earlier = start_file(settings), Earlier.of(settings, schema)
    state: Mapping[str, Tensor] | None = read_weights_file(file) if file else None
    if state and earlier and (match := Match.of(earlier.schema, schema)):
        as_saved = settings if _has_adapter(state) else settings.model_copy(update={"lora": None})
        state = Growth(earlier, match, partial(_assembled, as_saved, seed)).weights(state)
    return _assembled(settings, seed, schema, state)


def _assembled(
    settings: ModelSettings, seed: int, schema: Schema, state: Mapping[str, Tensor] | None
) -> nn.Module:
    name, file = short_name(settings.name), start_file(settings)
    under_new_adapter = bool(settings.lora) and not _has_adapter(state or {})
    try:
        with seeded_globals(derive(seed, "model")):
            network = _network(settings, schema)
            if state is not None and under_new_adapter:
                load_weights(network.module, state, file)
            model = fine_tuned(network, settings)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"building {name} failed: {type(error).__name__}: {error}") from error
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError(f"{name} has no parameter to train")
    widen(model)  # first, or half precision would round the weights
    if state is not None and not under_new_adapter:
        load_weights(model, state, file)
    setattr(model, HEAD, network.head)
    if not (is_pretrained(settings.name) or MODELS.is_built_in(settings.name)):  # those give logits
        setattr(model, READER, reader := Reader.of(schema))
        for inputs in _made_up_inputs(schema):
            reader.study(model, inputs)
    return model


def build_models(
    scenario: Scenario, schema: Schema, tiers: Iterable[str] = ("student", "assistant", "teacher")
) -> dict[str, nn.Module]:
    """FedTA's own network for each tier. The student is the model that the clients train."""
    named, seed = scenario.model, scenario.seed
    models = {
        tier: build_model(named, schema, seed)
        if tier == "student"
        else build_model(ModelSettings(name=getattr(named, tier)), schema, derive(seed, tier))
        for tier in tiers
    }
    for tier in models.keys() - {"student"}:
        reader_of(models[tier]).student = models.get("student")
    return models


def saved_model(scenario: Scenario, schema: Schema, name: str) -> nn.Module:
    """One of the topology's `models`, untrained. Only its own code is imported."""
    if name == topology_of(scenario).models[-1]:
        return build_model(scenario.model, schema, scenario.seed)
    student, own = build_models(scenario, schema, ["student", name]).values()
    nested = scenario.strategy.parameters["form"] == "nested"
    return Nested(student, own, schema.task.logits) if nested else own


def result_models(scenario: Scenario, schema: Schema) -> dict[str, nn.Module]:
    return {name: saved_model(scenario, schema, name) for name in topology_of(scenario).models}


class Nested(nn.Module):
    """A larger FedTA model: the mean of the student's logits and its own network's."""

    def __init__(
        self, student: nn.Module, own: nn.Module, logits: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__()
        self.student, self.own, self.logits = student, own, logits
        reader_of(self).student = student

    def forward(self, *arguments: Inputs, **keywords: Inputs) -> Tensor:
        parts = (
            reader_of(part).logits(part, keywords or arguments, partial(run_model, part))
            for part in (self.student, self.own)
        )
        return torch.stack([self.logits(outputs) for outputs in parts]).mean(0)


def _has_adapter(state: Mapping[str, Tensor]) -> bool:
    return any(name.startswith(ADAPTED_PREFIX) for name in state)


def _network(settings: ModelSettings, schema: Schema) -> Network:
    if is_pretrained(name := settings.name):
        return open_hub(name).network(schema, schema.outputs)
    factory = MODELS.load(name)
    offered = {"input_shape": tuple(schema.shape), "outputs": schema.outputs}
    wanted = inspect.signature(factory).parameters
    model = factory(**{key: value for key, value in offered.items() if key in wanted})
    if not isinstance(model, nn.Module):
        raise InputError(f"{name} must return a torch.nn.Module, not {type(model).__name__}")
    _size_lazy_layers(model, schema)
    for part in model.modules():  # an update is dense anyway, and Adam takes no sparse gradient
        if isinstance(part, nn.Embedding | nn.EmbeddingBag):
            part.sparse = False
    needs_head = settings.lora or settings.train == "head" or settings.local
    return Network(model, _head(model, schema) if needs_head else [])


def _head(model: nn.Module, schema: Schema) -> list[str]:
    tries = _made_up_inputs(schema) if schema.format > 1 else []  # an old run keeps its head
    found = (last_run(model.eval(), inputs) for inputs in tries)
    return next(filter(None, found), last_defined(model))


def _made_up_inputs(schema: Schema) -> list[Tensor]:
    """A batch of numbers and one of tokens, if the inputs have a shape. The same at each party."""
    numbers = torch.rand(2, *schema.shape, generator=torch_generator(0, "inputs"))
    return [numbers, numbers.long()] if schema.shape else []


@torch.no_grad()
def _size_lazy_layers(model: nn.Module, schema: Schema) -> None:
    def is_lazy() -> bool:
        return any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()]))

    for dtype in (torch.float32, torch.int64):
        if is_lazy():
            with suppress(Exception):
                run_model(model.eval(), torch.zeros(2, *schema.shape, dtype=dtype))
    if is_lazy():
        raise InputError("the model's lazy layers have no size; run a batch through it first")
