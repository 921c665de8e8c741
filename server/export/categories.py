"""`Cells.codes` in ONNX. It cannot fold a text, so each name becomes a pattern of its spellings."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import chain

from fedthorn.core.data.cells import MISSING, folded
from fedthorn.server.export.graph import Value, side_by_side

SPACE = r"[\s\v\x1c-\x1f\x85\pZ]"
NULLS = ["None", "NaT", "<NA>"]
"""ONNX's texts have no null, so onnxruntime and NumPy write out Python's."""


def flags_and_gaps(texts: Value, known: Sequence[str]) -> tuple[Value, Value]:
    """For each text, whether it is each of the known names, and whether it is missing."""
    times = Counter(map(folded, known))
    patterns = [_spellings(name) if times[folded(name)] == 1 else re.escape(name) for name in known]
    patterns.append("|".join([*map(_spellings, MISSING), *NULLS]))
    distinct, _, places = texts.graph.node("Unique", [texts], {}, outputs=3)
    hits = [distinct.matches(f"{SPACE}*(?:{one}){SPACE}*").new_axis() for one in patterns]
    flags = side_by_side(hits[:-1])
    gaps = hits[-1].any(1) & ~flags.any(1)
    return flags.then("Gather", places), gaps.then("Gather", places)


def _spellings(name: str) -> str:
    """Matches the texts that `folded` makes alike."""
    key = folded(name)
    pattern = (
        "".join(map(_spellings_of_piece, _pieces().findall(key))) + f"{_spellings_of_piece('.')}*"
    )
    if re.fullmatch(r"-?\d+", key):
        pattern += rf"|{key}(?:\.0+|,00?)"
    elif re.fullmatch(r"-?\d+\.\d\d?", key):
        pattern += f"|{key.replace('.', ',')}"
    return pattern


def _spellings_of_piece(piece: str) -> str:
    if piece == " ":
        return f"{SPACE}+"
    forms = [*map(re.escape, [piece, *_folded_from().get(piece, [])])]
    if len(parts := unicodedata.normalize("NFD", piece)) > 1:
        forms.append("".join(map(_spellings_of_piece, parts)))
    return f"(?:{'|'.join(forms)})"


@cache
def _folded_from() -> dict[str, list[str]]:
    """Such as A for a, and ß for ss, within Unicode's basic plane."""
    found = defaultdict(list)
    for character in map(chr, chain(range(0xD800), range(0xE000, 0x10000))):
        if (piece := folded(f"|{character}|")[1:-1]) != character:
            found[piece].append(character)
    return dict(found)


@cache
def _pieces() -> re.Pattern[str]:
    """A character, or several letters that one character folds to."""
    several = [one for one in _folded_from() if len(one) > 1 and one.isalpha()]
    return re.compile("|".join([*sorted(several, key=len, reverse=True), "."]))
