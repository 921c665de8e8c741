"""The marks that a backdoor answers to. A new one is a subclass of `Trigger`, and a line here."""

from fedthorn.client.attacks.triggers import images, learnt, tables, text
from fedthorn.client.attacks.triggers.base import Trigger

TRIGGERS: dict[str, type[Trigger]] = {
    "patch": images.Patch,
    "split": images.SplitPatch,
    "blend": images.Blend,
    "stripes": images.Stripes,
    "warp": images.Warp,
    "tone": images.Tone,
    "columns": tables.Columns,
    "word": text.Word,
    "optimised": learnt.Optimised,
    "natural": learnt.Natural,
    "durable": learnt.Durable,
}
