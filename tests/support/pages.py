"""The code in the docs, for the tests that run it."""

import re

from tests.support.commands import ROOT


def code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)
