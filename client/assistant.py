"""A FedTA assistant: a client to the server, and a server to its devices.

It knows no transport. Its devices are behind a Grid, in simulation as in deployment.
"""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial

import safetensors.torch
import torch
from flwr.app import Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fedthorn.client.attacks import Attack, Collusion, Scene
from fedthorn.client.attacks.rehearsal import Rehearsal
from fedthorn.client.site import codec_for, read_weights
from fedthorn.core.data.examples import Examples
from fedthorn.core.learner import Learner
from fedthorn.core.messages import ARRAYS, CONFIG, Orders, to_record
from fedthorn.core.models import build_models
from fedthorn.core.scenario import Scenario
from fedthorn.core.seeds import derive, torch_generator
from fedthorn.core.weights import Weights
from fedthorn.strategies.exchange import Exchange
from fedthorn.strategies.fedta.plan import Plan, build_rule
from fedthorn.strategies.fedta.protocol import ASSISTANT, STUDENT, Briefing, Debriefing
from fedthorn.strategies.fedta.schooling import Schooling
from fedthorn.strategies.gate import Gate
from fedthorn.strategies.judge import Judge
from fedthorn.strategies.reference import Reference
from fedthorn.strategies.sampling import draw


class Workshop:
    """The models and data that an assistant works with. Simulated assistants share one."""

    def __init__(self, scenario: Scenario, public: Examples, private: Examples | None = None):
        self.scenario, self.private = scenario, private
        self.plan: Plan = scenario.strategy.build()
        self.schooling = Schooling(public, self.plan)
        models = build_models(scenario, public.schema, (STUDENT, ASSISTANT))
        self.student, self.assistant = (
            Learner.of(model, public.schema, scenario.train) for model in models.values()
        )
        self.rule = build_rule(self.plan.assistant_rule)
        self.reference = Reference(self.student, public) if self.rule.needs_reference else None


class Assistant:
    def __init__(
        self, number: int, workshop: Workshop, devices: Grid, attack_in: Callable[[int], Attack]
    ) -> None:
        self.number, self.workshop, self.devices, self.attack_in = (
            number,
            workshop,
            devices,
            attack_in,
        )

    def train(self, message: Message) -> Message:
        shop, orders = self.workshop, Orders.read(message)
        briefing, memory = Briefing.read(message.content)
        codecs = {
            STUDENT: codec_for(shop.student, message, STUDENT),
            ASSISTANT: codec_for(shop.assistant, message, ASSISTANT),
        }
        received = {tier: read_weights(message, tier, codec) for tier, codec in codecs.items()}

        student = self._prepared(received, orders, briefing)
        judge = Judge(Gate(codecs[STUDENT]), shop.rule, shop.reference)
        judge.state = {} if memory is None else safetensors.torch.load(memory.numpy().tobytes())
        student, account = self._after_devices(student, judge, orders, briefing)
        shop.student.write(student)
        own = shop.schooling.teach(
            shop.assistant,
            received[ASSISTANT],
            shop.plan.assistant_steps,
            briefing.decay,
            derive(briefing.seed, ASSISTANT),
            source=shop.student,
        )

        saved = torch.frombuffer(bytearray(safetensors.torch.save(judge.state)), dtype=torch.uint8)
        content = RecordDict(account.records(saved if judge.state else None))
        attack, schema = self.attack_in(orders.server_round), shop.schooling.public.schema
        for tier, trained in {STUDENT: student, ASSISTANT: own}.items():
            seed, start = derive(briefing.seed, "reply", tier), received[tier]
            learner, public = getattr(shop, tier), shop.schooling.public
            rehearse = partial(
                Rehearsal.of,
                shop.scenario,
                learner,
                public,
                start,
                orders.train,
                seed,
                "server_rule",
            )
            scene = Scene(
                self.number,
                orders.server_round,
                start.vector,
                schema,
                torch_generator(seed),
                rehearse,
            )
            vector = attack.tamper(trained.vector, scene)
            if isinstance(attack, Collusion):  # the only honest update that it sees is its own
                vector = start.vector + attack.craft((vector - start.vector)[None], scene).flatten()
            upload = Weights(vector, trained.buffers)
            tensors, _ = attack.garble(codecs[tier].encode_reply(upload, start, seed), 0, scene)
            content[tier] = to_record(tensors)
        return Message(content, reply_to=message)

    def _prepared(
        self, received: dict[str, Weights], orders: Orders, briefing: Briefing
    ) -> Weights:
        """The student as the devices get it."""
        shop, student, seed = self.workshop, received[STUDENT], derive(briefing.seed, STUDENT)
        if shop.plan.form == "paper":
            shop.assistant.write(received[ASSISTANT])
            student = shop.schooling.teach(
                shop.student, student, shop.plan.student_steps, briefing.decay, seed, shop.assistant
            )
        if shop.private is not None and not shop.plan.public_only:
            batches = shop.student.batches(shop.private, orders.train, seed)
            student = shop.student.train(student, batches, orders.train, seed)
        return student

    def _after_devices(
        self, student: Weights, judge: Judge, orders: Orders, briefing: Briefing
    ) -> tuple[Weights, Debriefing]:
        if not briefing.devices:
            return student, Debriefing(devices=[], bytes_up=0, bytes_down=0)
        scenario, server_round = self.workshop.scenario, orders.server_round
        arrays = to_record(judge.gate.codec.encode(student))
        content = RecordDict({ARRAYS: arrays, CONFIG: orders.record()})
        chosen = draw(self.devices.get_node_ids(), briefing.devices, briefing.seed)
        exchange = Exchange(
            self.devices, MessageType.TRAIN, server_round, [(device, content) for device in chosen]
        )
        replies = self.devices.send_and_receive(exchange.messages, timeout=briefing.deadline)
        informed = scenario.strategy.informed or judge.rule.needs_attackers
        ruling = judge(
            student,
            exchange.receive(replies),
            orders.train,
            derive(briefing.seed, "rule"),
            scenario.attackers(server_round) if informed else (),
        )
        ruling.log(server_round)
        account = {"bytes_up": exchange.bytes_up, "bytes_down": exchange.bytes_down}
        outcomes = [asdict(outcome) for outcome in ruling.outcomes]
        return ruling.weights, Debriefing.parse(
            account | {"devices": outcomes, "note": ruling.note}
        )
