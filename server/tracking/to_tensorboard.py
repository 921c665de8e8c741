"""A run as one event file in its own folder, with one event for each round."""

import io
import os
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from fedthorn.core.files import append_to_file
from fedthorn.server.tracking.destination import Destination, Status, Update
from fedthorn.server.tracking.history import EVERY_ROUND, History

EVENTS = "tensorboard/events.out.tfevents.fedthorn"
FRAME_BYTES = 16
"""Around each record of the file: its length, and two checksums."""


class TensorBoard(Destination):
    def open(self, history: History) -> Update:
        return EventFile(history).update


class EventFile:
    def __init__(self, history: History) -> None:
        self.history, self.path = history, history.folder.path / EVENTS
        self.path.parent.mkdir(history.folder.path.stat().st_mode, exist_ok=True)  # as private
        append_to_file(self.path, b"")
        self._read()
        if not history.includes(self._rounds, self._last_seconds):  # as after a backup is put back
            os.truncate(self.path, 0)
            self._read()

    def update(self, status: Status) -> None:
        writer = RecordWriter(records := io.BytesIO())
        for event in self._missing():
            writer.write(event.SerializeToString())
            self._note(event)
        append_to_file(self.path, records.getvalue())

    def _read(self) -> None:
        self._started: float | None = None
        self._rounds, self._last_seconds = 0, 0.0
        self._texts: dict[str, bytes] = {}
        whole = 0
        for record in RawEventFileLoader(str(self.path)).Load():
            self._note(Event.FromString(record))
            whole += len(record) + FRAME_BYTES
        os.truncate(self.path, whole)  # TensorBoard reads nothing after a record that was cut short

    def _missing(self) -> Iterator[Event]:
        history = self.history
        started = self._started or history.likely_start()
        if self._started is None:
            yield Event(wall_time=started, file_version="brain.Event:2")
        for step in history.steps[self._rounds :]:
            values = [Summary.Value(tag=tag, simple_value=one) for tag, one in step.values.items()]
            summary = Summary(value=values)
            yield Event(wall_time=started + step.elapsed, step=step.round, summary=summary)
        texts: dict[str, Mapping[Any, object]] = {
            "scenario": history.settings,
            "site names": history.names,
            "summary": history.figures | history.hashes,
        }
        for tag, facts in texts.items():
            if facts and (text := _verbatim(facts)).encode() != self._texts.get(tag):
                summary = text_pb(tag, text)
                yield Event(wall_time=started + history.elapsed, step=self._rounds, summary=summary)

    def _note(self, event: Event) -> None:
        self._started = self._started or event.wall_time
        self._rounds = max(self._rounds, event.step)
        for value in event.summary.value:
            if value.tag == EVERY_ROUND:
                self._last_seconds = value.simple_value
            elif value.tensor.string_val:
                self._texts[value.tag] = value.tensor.string_val[0]


def _verbatim(facts: Mapping[Any, object]) -> str:
    """TensorBoard reads text as Markdown, which leaves an indented block as it is."""
    return textwrap.indent("\n".join(f"{key}: {value}" for key, value in facts.items()), " " * 4)
