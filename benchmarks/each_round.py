"""An observer that calls a function after each round."""

from collections.abc import Callable

from fedthorn.server.observers import Observer
from fedthorn.server.records import RoundRecord


class EachRound(Observer):
    essential = True

    def __init__(self, call: Callable[[RoundRecord], object]) -> None:
        self.call = call

    def on_round(self, record: RoundRecord) -> None:
        self.call(record)
