"""Markdown in which users' text stays text."""

import re
from collections.abc import Iterable, Sequence

from fedthorn.core.text import visible


def literal(text: str) -> str:
    """A code span, inside which no link, tag or emphasis is read."""
    text = visible(text).replace("\n", "\\n") or " "
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " * bool(text.strip(" ") and {text[0], text[-1]} & {"`", " "})
    return f"{fence}{padding}{text}{padding}{fence}"


def literals(texts: Iterable[str]) -> str:
    return ", ".join(map(literal, texts))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"

    return "\n".join([line(header), "|---" * len(header) + "|", *map(line, rows)])


def code(lines: Iterable[str]) -> str:
    """An indented block, which no text can close. Users' text goes in by `repr`."""
    return "\n".join(f"    {line}".rstrip() for line in lines)
