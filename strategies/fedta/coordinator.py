"""The server's side of FedTA. Its nodes are the assistants, and it runs a round for each model."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from flwr.app import MessageType, RecordDict
from flwr.serverapp import Grid
from torch import Tensor

from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.settings import Problems
from fedthorn.core.data.examples import batches_per_pass
from fedthorn.core.data.splits import Splits
from fedthorn.core.privacy.check import check_privacy
from fedthorn.core.scratch import MemoryBudget
from fedthorn.core.seeds import derive
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.models import Nested, build_models
from fedthorn.core.training.trial import check_model, constant_buffers
from fedthorn.core.training.weights import Weights
from fedthorn.core.wire.codec import Codec
from fedthorn.core.wire.messages import CONFIG, Orders, to_record
from fedthorn.strategies.coordinator import Coordinator, RoundReport, known_to
from fedthorn.strategies.dispatch import Dispatch, Inbox
from fedthorn.strategies.fedta.config import FedTAConfig
from fedthorn.strategies.fedta.distillation import BATCH_SIZE, Distiller
from fedthorn.strategies.fedta.optimizer import student_step
from fedthorn.strategies.fedta.protocol import ASSISTANT, STUDENT, TEACHER, Assignment
from fedthorn.strategies.fedta.reports import Reports
from fedthorn.strategies.gate import Gate
from fedthorn.strategies.optimizers import server_optimizer
from fedthorn.strategies.plan import RoundPlan
from fedthorn.strategies.reference import Reference, warn_if_thin
from fedthorn.strategies.round import Round, RoundResult
from fedthorn.strategies.sampling import draw
from fedthorn.strategies.state import State, joined, section, with_prefix


class FedTACoordinator(Coordinator):
    def __init__(
        self,
        scenario: Scenario,
        splits: Splits,
        budget: MemoryBudget,
        assistant_of: Callable[[int], int],
    ) -> None:
        self.scenario, self.budget, self.assistant_of = scenario, budget, assistant_of
        self.config: FedTAConfig = scenario.strategy.build()
        if not len(splits.public):
            raise Problems(
                ("data.public", "fedta needs a public set: give it, or data.public_size")
            )
        warn_if_thin(splits.public, "public")
        self.distiller = Distiller(splits.public, self.config)
        self.learners = {
            tier: Learner.of(model, splits.schema, scenario.train)
            for tier, model in build_models(scenario, splits.schema).items()
        }
        for learner in self.learners.values():
            check_model(learner, splits.test)
        check_privacy(scenario, self.learners[STUDENT], splits.test)
        self.rounds = {tier: self._new_round(tier) for tier in (STUDENT, ASSISTANT)}
        self.signature = " and ".join(self.learners[tier].signature for tier in self.rounds)
        self.nested = self.config.form == "nested"

        self.weights = {tier: learner.read() for tier, learner in self.learners.items()}
        self.averages = dict(self.weights)
        """The run's models. Those that train jump about while the learning rate is high."""
        self.student_optimizer_state: State = {}
        self.assistants_states: dict[int, Tensor | None] = {}
        self.own_students: dict[int, Weights] = {}
        """In the paper's form, each assistant has a student of its own."""

    def run_round(self, number: int, grid: Grid) -> RoundReport:
        if number == 1:
            self._warm_up()
        self._teach(number, ASSISTANT, self.config.handdown_steps, source=TEACHER)
        dispatch = Dispatch(grid, MessageType.TRAIN, number, self._assignments(number, grid))
        reports = Reports.read(dispatch.send(self.scenario.federation.deadline), self.assistant_of)
        self.assistants_states |= reports.rule_states

        own_models = self._aggregate(number, ASSISTANT, reports.inbox)
        self.weights[ASSISTANT] = own_models.weights
        advance = self._advance_shared_student if self.nested else self._keep_own_students
        students = advance(number, reports.inbox)
        self._teach(number, TEACHER, self.config.teacher_steps, source=ASSISTANT)
        # While the models learn fast, an average of over an eighth of the rounds would lag.
        kept = min(self.config.averaging, self._decay(number), (number - 1) / (number + 7))
        for tier, learner in self.learners.items():
            self.weights[tier] = latest = learner.layout.rounded(self.weights[tier])
            self.averages[tier] = learner.layout.rounded(latest.towards(self.averages[tier], kept))
        return reports.merged(students, own_models)

    def models(self) -> dict[str, tuple[Learner, Weights]]:
        whole = {tier: self._whole(tier, self.averages) for tier in (TEACHER, ASSISTANT, STUDENT)}
        return {tier: (learner, learner.read()) for tier, learner in whole.items()}

    def arrays(self) -> State:
        return self._tensors(self.averages)

    def state_dict(self) -> State:
        state = self.student_optimizer_state | with_prefix("latest", self._tensors(self.weights))
        for tier, tiers_round in self.rounds.items():
            state |= with_prefix(f"rule.{tier}", tiers_round.state_dict())
        state |= {
            f"memory.{n}": one for n, one in self.assistants_states.items() if one is not None
        }
        for assistant, student in self.own_students.items():
            state |= with_prefix(f"own.{assistant}", self.learners[STUDENT].layout.tensors(student))
        return state

    def restore(self, arrays: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> None:
        latest = section("latest", state) or arrays  # formats 1 and 2 have no averages
        for tier, learner in self.learners.items():
            self.averages[tier] = learner.layout.weights(section(tier, arrays))
            self.weights[tier] = learner.layout.weights(section(tier, latest))
        self.student_optimizer_state = {key: one for key, one in state.items() if "." not in key}
        for tier, tiers_round in self.rounds.items():
            tiers_round.load_state_dict(section(f"rule.{tier}", state))
        self.assistants_states = {int(n): one for n, one in section("memory", state).items()}
        for assistant in range(self.scenario.federation.assistants):
            if tensors := section(f"own.{assistant}", state):
                self.own_students[assistant] = self.learners[STUDENT].layout.weights(tensors)

    def _tensors(self, weights: Mapping[str, Weights]) -> State:
        return joined({t: one.layout.tensors(weights[t]) for t, one in self.learners.items()})

    def _new_round(self, tier: str) -> Round:
        learner, public = self.learners[tier], self.distiller.public
        rule = self.config.server_rule.build()
        reference = Reference(learner, public) if rule.needs_reference else None
        codec = Codec(
            learner.layout, self.scenario.federation.bits, constant_buffers(learner, public)
        )
        optimizer = server_optimizer(self.scenario.server)
        gate = Gate(codec, arrays_key=tier)
        return Round(gate, rule, reference, optimizer, self.budget, learner.device)

    def _assignments(self, number: int, grid: Grid) -> dict[int, RecordDict]:
        """Samples the round's assistants, and shares its devices out among them."""
        scenario, federation = self.scenario, self.scenario.federation
        train = scenario.train.in_round(number, scenario.rounds)
        shared: dict[str, Any] = {
            CONFIG: Orders(
                number, train, federation.bits, uploads=scenario.planned_uploads
            ).record(),
            ASSISTANT: to_record(self.rounds[ASSISTANT].gate.codec.encode(self.weights[ASSISTANT])),
        }
        seed, count = derive(scenario.secret_seed, number), federation.assistants_per_round
        devices = range(0 if self.config.public_only else federation.sample_size)
        codec, contents = self.rounds[STUDENT].gate.codec, {}
        common = to_record(codec.encode(self.weights[STUDENT]))
        for place, assistant in enumerate(draw(grid.get_node_ids(), count, seed)):
            assignment = Assignment(
                devices=len(devices[place::count]),
                seed=derive(seed, "assistant", assistant),
                decay=self._decay(number),
                deadline=federation.deadline / 2,  # so that it can still answer in time
            )
            own = self.own_students.get(assistant)
            student = common if own is None else to_record(codec.encode(own))
            notes = assignment.records(self.assistants_states.get(assistant))
            contents[assistant] = RecordDict({**shared, STUDENT: student, **notes})
        return contents

    def _aggregate(
        self, number: int, tier: str, inbox: Inbox, starts: Mapping[int, Weights] | None = None
    ) -> RoundResult:
        scenario, tiers_round = self.scenario, self.rounds[tier]
        trained_with = {
            STUDENT: scenario.train.in_round(number, scenario.rounds),
            ASSISTANT: self.distiller.settings(self.config.assistant_steps, self._decay(number)),
        }
        plan = RoundPlan(
            number,
            derive(scenario.secret_seed, "rule", tier, number),
            trained_with[tier],
            known_to(tiers_round.rule, scenario, scenario.attacking_assistants(number)),
        )
        return tiers_round.aggregate(self.weights[tier], inbox, plan, starts)

    def _advance_shared_student(self, number: int, inbox: Inbox) -> RoundResult:
        before, result = self.weights[STUDENT].vector, self._aggregate(number, STUDENT, inbox)
        if (update := result.weights.vector - before).any():
            step, self.student_optimizer_state = student_step(
                self.config,
                self.learners[STUDENT].layout,
                before,
                update,
                self.student_optimizer_state,
            )
            vector = before + self._decay(number) * step
            self.weights[STUDENT] = replace(result.weights, vector=vector)
        self._teach(number, STUDENT, self.config.student_steps)
        return result

    def _keep_own_students(self, number: int, inbox: Inbox) -> RoundResult:
        """An accepted student goes back to its own assistant. Their merge is what we report."""
        sent = {one: self._student_of(one) for one in inbox.contents}
        result = self._aggregate(number, STUDENT, inbox, sent)
        self.weights[STUDENT] = result.weights
        for one in (outcome.id for outcome in result.outcomes if outcome.reason is None):
            upload = self.rounds[STUDENT].gate.admit(inbox.contents[one], sent[one])
            self.own_students[one] = Weights(sent[one].vector + upload.update, upload.buffers)
        return result

    def _warm_up(self) -> None:
        steps = self.config.warmup_epochs * batches_per_pass(len(self.distiller.public), BATCH_SIZE)
        for tier, learner in self.learners.items():
            if self.nested or tier == TEACHER:
                seed = derive(self.scenario.seed, "warm up", tier)
                self.weights[tier] = self.distiller.teach(
                    learner, self.weights[tier], steps, 0.5, seed
                )

    def _teach(self, number: int, tier: str, steps: int, source: str | None = None) -> None:
        self.weights[tier] = self.distiller.teach(
            self.learners[tier],
            self.weights[tier],
            steps,
            self._decay(number),
            derive(self.scenario.seed, "public", tier, number),
            self._whole(source, self.weights) if source else None,
        )

    def _decay(self, number: int) -> float:
        """From 1 in the first round towards 0, as a cosine."""
        return (1 + math.cos(math.pi * (number - 1) / self.scenario.rounds)) / 2

    def _whole(self, tier: str, weights: Mapping[str, Weights]) -> Learner:
        """A tier's model as it is used, holding these weights."""
        own, student = self.learners[tier], self.learners[STUDENT]
        own.write(weights[tier])
        if tier == STUDENT or not self.nested:
            return own
        student.write(weights[STUDENT])
        schema = self.distiller.public.schema
        nested = Nested(student.model, own.model, schema.task.logits)
        return Learner.of(nested, schema, self.scenario.train)

    def _student_of(self, assistant: int) -> Weights:
        return self.own_students.get(assistant, self.weights[STUDENT])
