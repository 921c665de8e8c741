"""Results go to standard output; progress, warnings and errors to standard error."""

from typing import Any

from rich.console import Console
from rich.text import Text

from fedthorn.core.text import visible


class PlainConsole(Console):
    """Names and reasons come from users and clients, so no text is read as markup or escapes."""

    def __init__(self, *, stderr: bool) -> None:
        super().__init__(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=stderr)

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(visible(text), **options)


results = PlainConsole(stderr=False)
messages = PlainConsole(stderr=True)
