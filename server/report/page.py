"""What a report is made of."""

from collections.abc import Sequence
from dataclasses import dataclass

from matplotlib.figure import Figure


@dataclass(frozen=True)
class Chart:
    name: str
    """The name of its file, when figures are saved."""
    figure: Figure


@dataclass(frozen=True)
class Section:
    title: str
    text: str = ""
    chart: Chart | None = None
    table: Sequence[Sequence[str]] = ()
    """A header, and then the rows."""
    code: str = ""


@dataclass(frozen=True)
class Page:
    title: str
    subtitle: str
    facts: dict[str, str]
    sections: list[Section]
