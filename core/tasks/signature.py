"""What a model takes and gives. It is all that a task or a hub knows of the data."""

from typing import Literal

from fedthorn.core.config.settings import Settings


class Signature(Settings):
    format: Literal[1, 2] = 2
    """A run or a kit with format 1 reads and cuts its data as it did when it was begun."""
    kind: Literal["image", "table", "array", "text", "structured"]
    """`structured` inputs are tuples or dicts, or vary in length."""
    shape: list[int]
    """The shape of one model input. Images are channels, height, width. Empty if it has none."""
    max_tokens: int | None = None

    task_name: str | None = None
    """The task. Left out, it is `classification` if there are classes, and else `regression`."""
    label: str | None = None
    """The name of the label column."""
    targets: list[str] | None = None
    """In its place, the names of a regression's several outputs, in the model's order."""
    event: str | None = None
    """The name of the column that says whether the label is the time of an event."""
    text: str | None = None
    """The name of the column of text. Without prompts, a language model's is its label too."""
    classes: list[str] | None
    """The classes' names, in the order of the model's outputs; none for regression."""
    class_counts: list[int] | None = None
    """About how many examples of each class the server holds."""
    negative_counts: list[int] | None = None
    """For each of several labels, how many of the server's examples lack it."""
    positive: str | None = None
    """Which of two classes is the one to find. Left out, it is the last."""
    target_mean: float | list[float] = 0.0
    target_std: float | list[float] = 1.0
    """A regression model learns `(label - target_mean) / target_std`. Lists go with `targets`.
    A model of counts gives `log(label / target_mean)`, and `target_std` only scales its loss."""
    labels_as_given: bool = False
    """Whether a regression's labels stay as they are, for a loss of the user's own."""
    mask_shape: list[int] | None = None
    mask_values: list[int] | None = None
    """The value that stands for each class in a mask."""
    void_value: int | None = None
    """The value of a mask's pixels that have no label."""
