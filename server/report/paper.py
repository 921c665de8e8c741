"""A comparison's tables as LaTeX or Markdown, in which names stay text."""

import re
from collections.abc import Sequence

from fedthorn.core.text import visible

Rows = Sequence[Sequence[str]]

_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a row's end it would open an optional argument
    "*": "{*}",
    "±": r"$\pm$",
}


def latex(title: str, rows: Rows) -> str:
    """It needs the package booktabs."""
    header, *body = (" & ".join(map(_for_latex, row)) + r" \\" for row in rows)
    return "\n".join(
        [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{_for_latex(title)}}}",
            rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}",
            *(r"\toprule", header, r"\midrule", *body, r"\bottomrule"),
            r"\end{tabular}",
            "\\end{table}\n",
        ]
    )


def markdown(title: str, rows: Rows) -> str:
    header, *body = (f"| {' | '.join(map(_for_markdown, row))} |" for row in rows)
    rule = "|---|" + "---:|" * (len(rows[0]) - 1)
    return "\n".join([_for_markdown(title), "", header, rule, *body, ""])


FORMATS = {"latex": (latex, "tables.tex"), "markdown": (markdown, "tables.md")}


def _for_latex(text: str) -> str:
    return _one_line(text).translate(str.maketrans(_LATEX))


def _for_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$!]", r"\\\g<0>", _one_line(text))


def _one_line(text: str) -> str:
    return " ".join(visible(text).split())
