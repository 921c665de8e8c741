"""Showing other people's text so that it stays text."""

import re

MAX_LINE = 200
# Controls but for tab and newline, marks that reorder a line, and what XML cannot hold.
_UNSAFE = re.compile("[\0-\b\v-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_RAW_BYTES = range(0xDC80, 0xDD00)
"""How Python holds the bytes of a file's name that are not UTF-8."""


def visible(text: str) -> str:
    """Writes each character that could steer a terminal or break a page as its escape."""
    return _UNSAFE.sub(lambda match: _escape(ord(match[0])), text)


def printable(text: str) -> str:
    """A sender's words as one short line, the last, that cannot steer a terminal."""
    last_line = text[-10 * MAX_LINE :].strip().rpartition("\n")[2]
    return "".join(c if c.isprintable() else "?" for c in last_line)[:MAX_LINE]


def is_utf8(name: str) -> bool:
    return not re.search("[\ud800-\udfff]", name)


def _escape(code: int) -> str:
    if code in _RAW_BYTES:
        code -= 0xDC00
    return f"\\x{code:02x}" if code < 256 else f"\\u{code:04x}"


def list_names(names: list[str], most: int = 8) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
