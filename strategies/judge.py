"""One round's way from replies to new weights: the gate, then the rule, then the buffers."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fedthorn.core.log import log
from fedthorn.core.messages import DRILL
from fedthorn.core.metrics import finite
from fedthorn.core.scenario import TrainSettings
from fedthorn.core.weights import Weights
from fedthorn.strategies.buffers import merge_buffer
from fedthorn.strategies.gate import Gate, Inbox, Refusal, Upload, all_finite, read_figures
from fedthorn.strategies.reference import Reference
from fedthorn.strategies.rules.base import Context, Rule, Verdict

KNOWN_ATTACKER = "a known attacker"


@dataclass(frozen=True)
class Outcome:
    """What became of one sampled client."""

    id: int
    weight: float = 0.0
    reason: str | None = None
    """Why it was refused, or `None` if it was accepted."""
    scores: Mapping[str, float | None] = field(default_factory=dict)
    standing: str | None = None
    """What the rule makes of its conduct so far, if it remembers clients."""
    admitted: bool = True
    """Whether its reply passed the gate, and so reached the rule."""
    drill: bool = False
    """Whether it says that its operator told it to attack. No rule sees this."""


@dataclass(frozen=True)
class Ruling:
    weights: Weights
    outcomes: list[Outcome]
    note: str | None = None
    """Why the model stayed as it was, if it did."""

    def log(self, server_round: int) -> None:
        for outcome in self.outcomes:
            if outcome.reason is not None:
                log.info("Round %d: refused %d: %s", server_round, outcome.id, outcome.reason)
        if self.note is not None:
            log.info("Round %d: the model stays as it was: %s", server_round, self.note)


@dataclass
class Judge:
    gate: Gate
    rule: Rule
    reference: Reference | None = None
    state: dict[str, Tensor] = field(default_factory=dict)

    def __call__(
        self,
        sent: Weights,
        inbox: Inbox,
        train: TrainSettings | None,
        seed: int,
        attackers: Collection[int] = (),
        starts: Mapping[int, Weights] | None = None,
    ) -> Ruling:
        """`train` is how the clients trained, if that is known. `attackers` is for controls.

        `starts` are the weights that each client was sent, if those were not `sent` for all.
        """
        uploads, refused = {}, dict(inbox.refused)
        for client, content in inbox.contents.items():
            try:
                if client in attackers:
                    raise Refusal(KNOWN_ATTACKER)
                upload = self.gate.admit(content, starts[client] if starts else sent)
                if starts:
                    upload = replace(
                        upload, update=upload.update + starts[client].vector - sent.vector
                    )
                uploads[client] = upload
            except Refusal as refusal:
                refused[client] = str(refusal)

        verdict = self._verdict(sent, uploads, train, seed)
        weights = sent
        if verdict.update is not None:
            moved = self._applied(sent, verdict, list(uploads.values()))
            changed = [moved.vector, *(moved.buffers[name] for name in self.gate.codec.buffers)]
            if all(map(all_finite, changed)):
                weights = moved
            else:
                verdict = replace(verdict, update=None, note="the new model would not be finite")

        outcomes = _outcomes(list(uploads), verdict)
        outcomes += [Outcome(one, reason=why, admitted=False) for one, why in refused.items()]
        drills = {one for one, content in inbox.contents.items() if DRILL in read_figures(content)}
        outcomes = [replace(outcome, drill=outcome.id in drills) for outcome in outcomes]
        return Ruling(weights, sorted(outcomes, key=lambda outcome: outcome.id), verdict.note)

    def _verdict(
        self, sent: Weights, uploads: Mapping[int, Upload], train: TrainSettings | None, seed: int
    ) -> Verdict:
        if len(uploads) < (fewest := self.rule.fewest_updates):
            return Verdict(None, note=f"{len(uploads)} usable replies, but the rule needs {fewest}")
        if self.reference is not None:
            self.reference.begin(sent, train or TrainSettings(), seed)
        context = Context(
            clients=list(uploads),
            counts=[upload.count for upload in uploads.values()],
            # Adam's rate says nothing of the gradient's size, so it counts as unknown.
            lr=train.lr if train and train.optimizer == "sgd" else None,
            seed=seed,
            state=self.state,
            model=sent.vector,
            reference_set=self.reference,
        )
        rows = [upload.update for upload in uploads.values()]
        updates = torch.stack(rows) if rows else sent.vector.new_empty(0, len(sent.vector))
        return self.rule(updates, context)

    def _applied(self, sent: Weights, verdict: Verdict, uploads: Sequence[Upload]) -> Weights:
        assert verdict.update is not None
        codec = self.gate.codec
        buffers = {**sent.buffers, **codec.constants}
        accepted = [upload for row, upload in enumerate(uploads) if row not in verdict.reasons]
        if accepted and self.reference is None:
            for name in codec.buffers:
                groups = ([one.buffers[name] for one in group] for group in (accepted, uploads))
                buffers[name] = merge_buffer(name, *groups)
        # Through the model's own types, so that what is kept is exactly what is sent next.
        tensors = codec.layout.tensors(Weights(sent.vector + verdict.update, buffers))
        weights = codec.layout.weights(tensors)
        if self.reference is None:
            return weights
        return self.reference.remeasure(weights, codec.buffers)


def _outcomes(clients: Sequence[int], verdict: Verdict) -> list[Outcome]:
    rows = range(len(clients))
    if verdict.update is None:
        shares = [0.0 for _ in rows]
    elif verdict.weights is None:
        kept = len(clients) - len(verdict.reasons)
        shares = [0.0 if row in verdict.reasons else 1 / kept for row in rows]
    else:
        shares = verdict.weights.tolist()
    scores = {name: values.tolist() for name, values in verdict.scores.items()}
    return [
        Outcome(
            clients[row],
            shares[row],
            verdict.reasons.get(row),
            {name: finite(values[row]) for name, values in scores.items()},
            verdict.standings[row] if verdict.standings else None,
        )
        for row in rows
    ]
