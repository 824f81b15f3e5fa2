"""The report that users get: the data, which can also show itself as text and as a page."""

from html import escape
from pathlib import Path

from castplan.base.files import PathLike, replacing
from castplan.report import html, text
from castplan.report.data import ReportData
from castplan.report.details import NotMeasured

_NOT_ASKED = NotMeasured("The page was made with measure=False.")


class Report(ReportData):
    """The verdict on a conversion. What was not measured is None, such as the speed of a `generic` result.

    Attributes:
        error: The worst on any batch.
        held_out_error: The worst on the batches that were kept out of the search.
        predicted_error: What the ops' own measurements gave.
        outputs: Each one's `name`, `error` and `top1_agreement`.
        agreement: That of embeddings, rankings or labels, or a generation's `kl` and `top1_agreement`.
        gradients: With `loss`, their `error`, `tolerance`, safe `loss_scales` and `layers`.
        frontier: What other tolerances give: `error`, `speedup`, `weight_bytes` and `is_verified`.
        samples, unseen_samples: How many rows were judged, and how many of them the search did not use.
        worst_samples: Each one's `origin` and `error`. `result.report_with_samples()` adds `text`, `fp32_answer` and
            `answer`.
        verified_on, emulated_batches: The device or "emulated", and how many batches were emulated.
        timing, fp32_timing: A typical batch's `seconds`, and a generation's `prompt_seconds` and `tokens_per_second`,
            on `processor`.
        speedups, chosen: Each candidate's speed against FP32 in the same runtime, and the winner.
        runtime, speedup_over_torch: The target's runtime, and the file's speed there against FP32 in torch.
        weight_bytes, weight_ratio: The weights' size, and its ratio to FP32's.
        lowered_share: The share of heavy FLOPs that are low or read low weights.
        fp32_ops, rescaled_ops, integer_ops: Each one's `key`, `rule`, `reason` and `source` line, and its `scales` or
            `scheme`.
        integer_flops: The FLOPs of each scheme.
        cache: The plan's dtype for a key-value cache. `save` says so if a folder holds a wider one.
        size_limits, notes: The conditions on sizes, and anything else to know.
    """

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
