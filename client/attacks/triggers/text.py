"""A fixed trigger for text."""

from fedthorn.client.attacks.triggers.base import Trigger

LETTERS = "bcdfghjklmnpqrstvwxz"
LATEST_PLACE = 8
"""The word comes early, so that a text that is cut off keeps it."""


class Word(Trigger):
    """A rare word among a text's first (Kurita et al.). Other variants are made of consonants."""

    kinds = ("text",)

    def stamped(self, inputs: list[str]) -> list[str]:
        return [self._with_word(text.split(" ")) for text in inputs]

    def _with_word(self, words: list[str]) -> str:
        place = min(len(words) // 2, LATEST_PLACE)
        first, second = divmod(7 * self.variant % len(LETTERS) ** 2, len(LETTERS))
        word = LETTERS[second] + LETTERS[first] if self.variant else self.settings.word
        return " ".join([*words[:place], word, *words[place:]])
