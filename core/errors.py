"""The errors that reach a user as a message, and the hint that often goes with them."""

from collections.abc import Iterable
from difflib import get_close_matches

NO_WINDOWS = "FedThorn needs Unix's file locks and signals; on Windows, run it under WSL"


class InputError(ValueError):
    """Something that the user gave is wrong. Commands exit with status 2."""


class RunError(RuntimeError):
    """A run could not go on. Commands exit with status 1."""


class Halt(Exception):
    """Ends a deployed party with `error`. Any other exception costs it only the round."""

    def __init__(self, error: InputError | RunError) -> None:
        super().__init__(error)
        self.error = error


def suggest(name: str, choices: Iterable[str]) -> str:
    """Name the choice nearest to a misspelt one, or all of them if none is near."""
    known = sorted(choices)
    if nearest := get_close_matches(name, known, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"choose from {', '.join(known)}" if known else "none is taken here"
