"""Cuts the work that ends every run, and takes longer than a small one's training.

They hold in the tests' own process and in its forks. A command in a new interpreter takes none.
"""

import io
import os
from functools import cache
from importlib import metadata

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text

from fedthorn.core.training import scoring

ALL_RESAMPLES = scoring.RESAMPLES
_save, _rendered = Figure.savefig, {}


def take_shortcuts():
    os.fsync = os.fstat  # no test cuts the power; a bad descriptor is still an error
    scoring.RESAMPLES = 10  # but see the fixture `full_bootstrap`
    metadata.version = cache(metadata.version)
    Figure.savefig = _save_each_kind_once


def _save_each_kind_once(figure, stream, **options):
    """A figure that differs from an earlier one only in its numbers gets that one's picture. New
    words, a new format, or a curve with gaps are rendered."""
    words = frozenset(one.get_text() for one in figure.findobj(Text))
    has_gaps = any(not np.isfinite(one.get_xydata()).all() for one in figure.findobj(Line2D))
    if (kind := (options["format"], words, has_gaps)) not in _rendered:
        _save(figure, picture := io.BytesIO(), **options)
        _rendered[kind] = picture.getvalue()
    stream.write(_rendered[kind])
