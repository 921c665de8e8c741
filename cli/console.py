"""Results go to standard output; progress, warnings and errors to standard error."""

from rich.console import Console

# Names and reasons come from users and clients, so no text is ever read as markup.
results = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
messages = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)
