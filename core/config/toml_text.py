"""Reading TOML within limits: the parser itself has none on time, memory or depth."""

import re
import tomllib
from pathlib import Path
from typing import Any

from fedthorn.core.config.limits import MAX_DIGITS, MAX_NESTING, MAX_SETTINGS_BYTES
from fedthorn.core.errors import InputError
from fedthorn.core.files import read_file

_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
# The parser's cost grows with the square of a key's length, so this is looked for first.
_LONG_KEY = re.compile(rf"(?:\.[ \t]*+{_KEY_PART}[ \t]*+){{{MAX_NESTING}}}")
_TOO_DEEP = f"is nested more than {MAX_NESTING} deep, which is the limit"
_TOO_LONG = f"has a number of more than {MAX_DIGITS} digits, which is the limit"


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return parse_toml(read_file(path, MAX_SETTINGS_BYTES).decode("utf-8-sig"), str(path))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None


def parse_toml(text: str, origin: str) -> dict[str, Any]:
    """Raises `TOMLDecodeError` for bad syntax, and `InputError` past a limit."""
    if _LONG_KEY.search(text):
        raise InputError(f"{origin} {_TOO_DEEP}")
    try:
        values = tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        raise
    except RecursionError:
        raise InputError(f"{origin} {_TOO_DEEP}") from None
    except ValueError:  # Python's own limit on digits
        raise InputError(f"{origin} {_TOO_LONG}") from None
    _check(values, origin, depth=0)
    return values


def _check(value: object, origin: str, depth: int) -> None:
    if depth > MAX_NESTING:
        raise InputError(f"{origin} {_TOO_DEEP}")
    if isinstance(value, int) and abs(value) >= 10**MAX_DIGITS:
        raise InputError(f"{origin} {_TOO_LONG}")
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            _check(part, origin, depth + 1)
