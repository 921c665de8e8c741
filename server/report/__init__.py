"""One self-contained HTML page for a run, a comparison or a site."""

import base64
import io
import warnings
from collections.abc import Callable
from pathlib import Path

from fedthorn.core.audit.receipts import is_site_folder
from fedthorn.core.errors import InputError
from fedthorn.core.files import replace_file
from fedthorn.core.text import visible
from fedthorn.server.comparison import MANIFEST, Comparison
from fedthorn.server.observers import Observer, RunStart
from fedthorn.server.records import Record
from fedthorn.server.report.paper import tables_for_paper
from fedthorn.server.run_folder import RunFolder

REPORT = "report.html"


class Reporter(Observer):
    """Writes a run's report when it has finished."""

    essential = True

    def __init__(self, write: Callable[[Path], object] | None = None) -> None:
        self._write = write or write_report

    def on_start(self, run: RunStart) -> None:
        self._folder = run.folder

    def on_finish(self, summary: Record) -> None:
        self._write(self._folder)


def rehearse() -> None:
    """Loads the modules and fonts of a run's report, which takes as long as drawing it."""
    from fedthorn.server.report import plots, run_page  # noqa: F401

    plots.curves({"": {"": [{1: 1.0}]}}, "").savefig(io.BytesIO(), format="svg")


def write_report(folder: Path, figures: str | None = None) -> Path:
    """With `figures`, a file type, each figure is also saved in a file of its own."""
    is_comparison, is_site = (folder / MANIFEST).is_file(), is_site_folder(folder)
    if not (is_comparison or is_site or RunFolder(folder).scenario_file.is_file()):
        raise InputError(f"{folder} holds neither a run nor a comparison")

    import jinja2
    import matplotlib

    from fedthorn.server.report.comparison_page import comparison_page
    from fedthorn.server.report.page import Chart
    from fedthorn.server.report.plots import STYLE
    from fedthorn.server.report.run_page import run_page
    from fedthorn.server.report.site_page import site_page

    def drawn(chart: Chart, kind: str) -> bytes:
        stream = io.BytesIO()
        undated = {"CreationDate" if kind == "pdf" else "Date": None}
        chart.figure.savefig(stream, format=kind, dpi=200, metadata=undated)
        return stream.getvalue()

    def embedded(chart: Chart) -> str:
        if figures:
            (folder / "figures").mkdir(exist_ok=True)
            replace_file(folder / "figures" / f"{chart.name}.{figures}", drawn(chart, figures))
        return f"data:image/svg+xml;base64,{base64.b64encode(drawn(chart, 'svg')).decode()}"

    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    pages = jinja2.Environment(loader=loader, autoescape=True, finalize=lambda v: visible(str(v)))
    template = pages.get_template("page.html")
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables have the names in full
        if is_comparison:
            page = comparison_page(Comparison.open(folder))
        else:
            page = site_page(folder) if is_site else run_page(RunFolder(folder))
        replace_file(folder / REPORT, template.render(page=page, embedded=embedded))
    return folder / REPORT


def write_tables(folder: Path, form: str) -> Path:
    """A comparison's tables for a paper, as `latex` or `markdown`."""
    if not (folder / MANIFEST).is_file():
        raise InputError(f"{folder} holds no comparison, so it has no table")
    name, text = tables_for_paper(Comparison.open(folder), form)
    replace_file(folder / name, text)
    return folder / name
