"""The report that users get: the data, which can also show itself as text and as a page."""

from html import escape
from pathlib import Path

from castplan.base.files import PathLike, replacing
from castplan.report import html, text
from castplan.report.data import ReportData
from castplan.report.details import NotMeasured

_NOT_ASKED = NotMeasured("The page was made with measure=False.")


class Report(ReportData):
    def to_html(self, path: PathLike | None = None, *, title: str | None = None, measure: bool = True) -> str:
        """One self-contained page, which is also written to `path` if that is given.

        The first call runs the FP32 model again, to measure the error along its depth, the error that each pin
        prevents, and `.half()` and autocast. With `measure=False`, or if that model is gone or has changed, the page
        leaves those out and says so.
        """
        page = html.render(self, title or self.details.title, self.details.measured() if measure else _NOT_ASKED)
        if path is not None:
            with replacing(Path(path)) as draft:
                draft.write_bytes(page.encode())
        return page

    def _repr_html_(self) -> str:
        """For notebooks. A frame keeps the page's styles and script apart from the notebook's."""
        style = "width:100%;height:46rem;border:0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{escape(self.to_html())}"></iframe>'

    def __repr__(self) -> str:
        return text.render(self)
