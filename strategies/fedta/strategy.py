"""The server's side of a FedTA round. Its nodes are the assistants."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid
from torch import Tensor

from fedthorn.core.codec import Codec
from fedthorn.core.data.examples import batches_per_pass
from fedthorn.core.data.splits import Splits
from fedthorn.core.learner import Learner
from fedthorn.core.messages import CONFIG, Orders, from_record, to_record
from fedthorn.core.models import Nested, build_models
from fedthorn.core.scenario import Scenario
from fedthorn.core.seeds import derive
from fedthorn.core.settings import Problems
from fedthorn.core.weights import Weights
from fedthorn.strategies.exchange import Exchange
from fedthorn.strategies.fedta.accounts import Accounts
from fedthorn.strategies.fedta.plan import Plan, build_rule
from fedthorn.strategies.fedta.protocol import ASSISTANT, STUDENT, TEACHER, Briefing
from fedthorn.strategies.fedta.schooling import BATCH_SIZE, Schooling
from fedthorn.strategies.fedta.stride import student_step
from fedthorn.strategies.gate import Gate, Inbox
from fedthorn.strategies.judge import Judge, Ruling
from fedthorn.strategies.planned import PlannedStrategy, section, with_prefix
from fedthorn.strategies.reference import Reference, warn_if_thin
from fedthorn.strategies.sampling import draw


class FedTA(PlannedStrategy):
    def __init__(self, scenario: Scenario, splits: Splits, assistant_of: Callable[[int], int]):
        self.scenario = scenario
        self.plan: Plan = scenario.strategy.build()
        if not len(splits.public):
            raise Problems(
                ("data.public", "fedta needs a public set: give it, or data.public_size")
            )
        warn_if_thin(splits.public, "public")
        self.schooling = Schooling(splits.public, self.plan)
        self.learners = {
            tier: Learner.of(model, splits.schema, scenario.train)
            for tier, model in build_models(scenario, splits.schema).items()
        }
        for learner in self.learners.values():
            learner.check(splits.test)
        self.judges, rule = {}, build_rule(self.plan.server_rule)
        for tier in (STUDENT, ASSISTANT):
            learner = self.learners[tier]
            reference = Reference(learner, splits.public) if rule.needs_reference else None
            constants = learner.constant_buffers(splits.public)
            gate = Gate(Codec(learner.layout, scenario.federation.bits, constants), arrays_key=tier)
            self.judges[tier] = Judge(gate, rule, reference)
        self.informed = scenario.strategy.informed or rule.needs_attackers
        self.nested = self.plan.form == "nested"
        self.accounts = Accounts(assistant_of)
        self.weights = {tier: learner.read() for tier, learner in self.learners.items()}
        self.velocity = torch.zeros_like(self.weights[STUDENT].vector)
        self.own_students: dict[int, Weights] = {}
        """In the paper's form, each assistant's own."""

    def initial_arrays(self) -> ArrayRecord:
        return self._arrays()

    def models(self, arrays: ArrayRecord) -> dict[str, tuple[Learner, Weights]]:
        self._take(arrays)
        whole = {tier: self._whole(tier) for tier in (TEACHER, ASSISTANT, STUDENT)}
        return {tier: (learner, learner.read()) for tier, learner in whole.items()}

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        scenario, federation, plan = self.scenario, self.scenario.federation, self.plan
        self._take(arrays)
        self._round = server_round
        self._decay = (1 + math.cos(math.pi * (server_round - 1) / scenario.rounds)) / 2
        if server_round == 1:
            self._warm_up()
        self._teach(ASSISTANT, plan.handdown_steps, source=TEACHER)

        self._train = scenario.train.in_round(server_round, scenario.rounds)
        mu = build_rule(plan.assistant_rule).proximal_mu
        orders = Orders(server_round, self._train, federation.bits, mu).record()
        seed, seats = derive(scenario.secret_seed, server_round), federation.assistants_per_round
        model = self._encoded(ASSISTANT, self.weights[ASSISTANT])
        contents = []
        for seat, assistant in enumerate(draw(grid.get_node_ids(), seats, seed)):
            briefing = Briefing(
                devices=0 if plan.public_only else len(range(seat, federation.per_round, seats)),
                seed=derive(seed, "assistant", assistant),
                decay=self._decay,
                deadline=federation.deadline / 2,  # so that it can still answer in time
            )
            content = RecordDict({CONFIG: orders, ASSISTANT: model})
            content[STUDENT] = self._encoded(STUDENT, self._student_of(assistant))
            content.update(briefing.records(self.accounts.memories.get(assistant)))
            contents.append((assistant, content))
        self._exchange = Exchange(grid, MessageType.TRAIN, server_round, contents)
        return self._exchange.messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, None]:
        plan = self.plan
        inbox = self.accounts.collect(self._exchange.receive(replies))
        ruling = self._judge(ASSISTANT, inbox)
        self.weights[ASSISTANT] = ruling.weights
        students = (
            self._advance_shared_student(inbox) if self.nested else self._keep_own_students(inbox)
        )
        self._teach(TEACHER, plan.teacher_steps, source=ASSISTANT)
        self.report = self.accounts.settle(
            students.outcomes, ruling.outcomes, self._exchange, students.note or ruling.note
        )
        return self._arrays(), None

    def signature(self) -> str:
        return " and ".join(self.learners[tier].signature for tier in (STUDENT, ASSISTANT))

    def save_state(self) -> dict[str, Tensor]:
        state = {"velocity": self.velocity}
        for tier, judge in self.judges.items():
            state |= with_prefix(f"rule.{tier}", judge.state)
        for assistant, memory in self.accounts.memories.items():
            state[f"memory.{assistant}"] = memory
        layout = self.learners[STUDENT].layout
        for assistant, student in self.own_students.items():
            state |= with_prefix(f"own.{assistant}", layout.tensors(student))
        return state

    def load_state(self, state: dict[str, Tensor]) -> None:
        self.velocity = state["velocity"]
        for tier, judge in self.judges.items():
            judge.state = section(f"rule.{tier}", state)
        for key, memory in section("memory", state).items():
            self.accounts.memories[int(key)] = memory
        for assistant in range(self.scenario.federation.assistants):
            if tensors := section(f"own.{assistant}", state):
                self.own_students[assistant] = self.learners[STUDENT].layout.weights(tensors)

    def _warm_up(self) -> None:
        steps = self.plan.warmup_epochs * batches_per_pass(len(self.schooling.public), BATCH_SIZE)
        for tier, learner in self.learners.items():
            if self.nested or tier == TEACHER:
                seed = derive(self.scenario.seed, "warm up", tier)
                self.weights[tier] = self.schooling.teach(
                    learner, self.weights[tier], steps, 0.5, seed
                )

    def _advance_shared_student(self, inbox: Inbox) -> Ruling:
        before, ruling = self.weights[STUDENT], self._judge(STUDENT, inbox)
        if (update := ruling.weights.vector - before.vector).any():
            layout, plan = self.learners[STUDENT].layout, self.plan
            step, self.velocity = student_step(
                layout, before.vector, update, self.velocity, plan.momentum, plan.stride
            )
            self.weights[STUDENT] = replace(
                ruling.weights, vector=before.vector + self._decay * step
            )
        self._teach(STUDENT, self.plan.student_steps)
        return ruling

    def _keep_own_students(self, inbox: Inbox) -> Ruling:
        """An accepted student goes back to its own assistant. Their merge is what we report."""
        gate, sent = (
            self.judges[STUDENT].gate,
            {one: self._student_of(one) for one in inbox.contents},
        )
        ruling = self._judge(STUDENT, inbox, sent)
        self.weights[STUDENT] = ruling.weights
        for outcome in ruling.outcomes:
            if outcome.reason is None:
                upload = gate.admit(inbox.contents[outcome.id], sent[outcome.id])
                self.own_students[outcome.id] = Weights(
                    sent[outcome.id].vector + upload.update, upload.buffers
                )
        return ruling

    def _judge(
        self, tier: str, inbox: Inbox, starts: Mapping[int, Weights] | None = None
    ) -> Ruling:
        scenario = self.scenario
        public = self.schooling.settings(self.plan.assistant_steps, self._decay)
        ruling = self.judges[tier](
            self.weights[tier],
            inbox,
            self._train if tier == STUDENT else public,
            derive(scenario.secret_seed, "rule", tier, self._round),
            scenario.attacking_assistants(self._round) if self.informed else (),
            starts,
        )
        ruling.log(self._round)
        return ruling

    def _teach(self, tier: str, steps: int, source: str | None = None) -> None:
        self.weights[tier] = self.schooling.teach(
            self.learners[tier],
            self.weights[tier],
            steps,
            self._decay,
            derive(self.scenario.seed, "public", tier, self._round),
            self._whole(source) if source else None,
        )

    def _whole(self, tier: str) -> Learner:
        """A tier's model as it is used, holding the current weights."""
        own, student = self.learners[tier], self.learners[STUDENT]
        own.write(self.weights[tier])
        if tier == STUDENT or not self.nested:
            return own
        student.write(self.weights[STUDENT])
        return Learner(Nested(student.model, own.model), own.loss, own.device)

    def _student_of(self, assistant: int) -> Weights:
        return self.own_students.get(assistant, self.weights[STUDENT])

    def _encoded(self, tier: str, weights: Weights) -> ArrayRecord:
        return to_record(self.judges[tier].gate.codec.encode(weights))

    def _take(self, arrays: ArrayRecord) -> None:
        tensors = from_record(arrays)
        for tier, learner in self.learners.items():
            self.weights[tier] = learner.layout.weights(section(tier, tensors))

    def _arrays(self) -> ArrayRecord:
        tensors: dict[str, Tensor] = {}
        for tier, learner in self.learners.items():
            tensors |= with_prefix(tier, learner.layout.tensors(self.weights[tier]))
        return to_record(tensors)
