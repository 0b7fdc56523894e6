"""The report: tables as CSV, figures as PNG, the saved result, and one self-contained HTML page."""

import base64
import html
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from jaxvcm.cli.messages import translate_findings
from jaxvcm.cli.output import stage_output, write_csv
from jaxvcm.cli.report_overview import render_overview
from jaxvcm.results.curve_display import build_curve_sections, format_tests
from jaxvcm.results.display import fold_summary, render_details, render_paragraph, render_section, render_table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from jaxvcm import Estimate, Fit, Model, Sweep

type TrueCurve = Callable[[np.ndarray], np.ndarray]

REPORT_FILENAME = "report.html"
RESULT_FILENAME = "result.nc"
MAX_FILENAME_TERM_LENGTH = 60
FIGURE_DPI = 200
CSS_PIXELS_PER_INCH = 100
PNG_COMPRESSION_LEVEL = 3
STYLESHEET = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 58rem; margin: 2rem auto; padding: 0 1rem; color: #222 }
h1 { font-size: 1.4rem; overflow-wrap: anywhere } h2 { font-size: 1.2rem; margin-top: 2rem }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .2rem 1rem } dt { font-weight: 600 } dd { margin: 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; display: block; overflow-x: auto }
td, th { padding: .15rem .6rem; text-align: right; border-bottom: 1px solid #ddd; white-space: nowrap }
thead th { white-space: normal }
tbody th { text-align: left; font-weight: 500 } details { margin: .8rem 0 } summary { cursor: pointer; color: #1f5fa8 }
pre { background: #f5f5f5; padding: 1rem; overflow-x: auto } img { max-width: 100%; display: block; margin: 1rem 0 }
"""
CURVE_CAPTION = (
    "The darker band holds each point with 95% probability, and the lighter band the whole curve. The histogram shows "
    "where the rows are. A faded interval has few or no rows."
)
QUANTILE_CAPTION = "If the fit is right, the share of rows below it is tau in every group of rows."
MAP_CAPTION = (
    "Each surface has a map of its estimate and one of its standard deviation. Dots are rows, and areas far from them "
    "are blank. In a hatched area, the 95% interval includes zero."
)
RESIDUAL_CAPTION = "If the model is right, quantile residuals are standard normal, and their orange mean line is flat."


class Report:
    """Writes each table and figure to `directory`, and collects their HTML."""

    def __init__(self, directory: Path, model: Model, result: Fit | Estimate | Sweep):
        self._directory = directory
        title = html.escape(model.formula)
        self._html_parts = [
            f'<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>{title}</title><style>{STYLESHEET}</style>',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<h1>{title}</h1>",
            render_overview(result),
            render_details("The model as specified, with its priors", model._repr_html_()),
        ]

    def render_html(self) -> str:
        return "\n".join(self._html_parts)

    def add_table(self, title: str, file_stem: str, table: pd.DataFrame) -> None:
        write_csv(table, self._directory / f"{file_stem}.csv")
        self._html_parts += [f"<h2>{title}</h2>", render_table(table.rename_axis(index=None, columns=table.index.name))]

    def add_figure(self, file_stem: str, axes: Axes | np.ndarray) -> None:
        path = self._directory / f"{file_stem}.png"
        width = round(CSS_PIXELS_PER_INCH * save_figure(axes, path))
        source = f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"
        self._html_parts.append(f'<img alt="{html.escape(file_stem)}" width="{width}" src="{source}">')

    def add_sweep(self, sweep: Sweep, truth: TrueCurve | None = None) -> None:
        best_fit = sweep.best() if len(sweep.problems) < len(sweep) else None
        if best_fit is not None:
            self._add_curves(best_fit, truth)
        self.add_table(f"The number of bins, by {sweep.criterion.upper()}", "sweep", sweep.summary())
        self._html_parts += [render_paragraph(f"bins={bins}: {reason}") for bins, reason in sweep.problems.items()]
        self.add_figure("criterion", sweep.plot())
        if best_fit is None:
            return
        for term in best_fit.record.structure.spec.terms:
            if term.basis.is_numeric and not term.name.startswith("s("):
                for prefix in best_fit.record.structure.split_classes():
                    file_stem = build_file_stem(self._directory, "grid", prefix + term.name, ".png")
                    self.add_figure(file_stem, sweep.plot_curves(prefix + term.name, truth=truth))
        self._add_parameters(best_fit)
        self._add_checks(best_fit)

    def add_fit(self, fit: Fit | Estimate, truth: TrueCurve | None = None) -> None:
        self._add_curves(fit, truth)
        self._add_parameters(fit)
        self._add_checks(fit)

    def _add_curves(self, fit: Fit | Estimate, truth: TrueCurve | None) -> None:
        terms = fit.terms()
        if not len(terms):
            return
        write_csv(terms, self._directory / "terms.csv")
        for term_name in terms.index:
            self._write_curve(fit, term_name)
        self._html_parts.append("<h2>Curves</h2>")
        self.add_figure("curves", fit.plot(truth=truth))
        if any(term.is_surface for term in fit.record.structure.spec.terms):
            self._html_parts.append(render_paragraph(MAP_CAPTION))
        if any(term.basis.is_numeric and not term.is_surface for term in fit.record.structure.spec.terms):
            self._html_parts.append(render_paragraph(CURVE_CAPTION))
        self._html_parts += map(render_section, [*build_curve_sections(fit.record), format_tests(terms)])

    def _add_checks(self, fit: Fit | Estimate) -> None:
        check_report = translate_findings(fit.check())
        (self._directory / "check.txt").write_text(f"{check_report}\n", encoding="utf-8")
        write_csv(fit.residuals().rename_axis("row").to_frame(), self._directory / "residuals.csv")
        has_distribution = fit.record.structure.family.loss is None
        caption = RESIDUAL_CAPTION if has_distribution else QUANTILE_CAPTION
        self._html_parts += ["<h2>Checks</h2>", check_report._repr_html_(), render_paragraph(caption)]
        self.add_figure("residuals", fit.plot_residuals())
        self.add_figure("predictions", fit.plot_predictions())
        if has_distribution:
            self.add_figure("predictive", fit.plot_predictive())
        if (dispersion := fit.record.errors.dispersion) is not None and dispersion.structure.spec.terms:
            self._html_parts.append("<details><summary>The fitted dispersion, on the log scale</summary>")
            for term in dispersion.structure.spec.terms:
                term_name = f"{fit.record.structure.family.dispersion_name}:{term.name}"
                self.add_figure(build_file_stem(self._directory, "curve", term_name, ".png"), fit.plot(term_name))
            self._html_parts.append("</details>")

    def _add_parameters(self, fit: Fit | Estimate) -> None:
        summary = fit.summary()
        write_csv(summary, self._directory / "summary.csv")
        table, folded = fold_summary(fit.record.structure, summary)
        self._html_parts += ["<h2>Parameters</h2>", render_table(table)]
        if folded is not None:
            self._html_parts.append(render_details(folded.title, render_table(folded.table)))

    def _write_curve(self, fit: Fit | Estimate, term_name: str) -> None:
        band = fit.curve(term_name, band="simultaneous")[["lower", "upper"]].add_prefix("simultaneous_")
        path = self._directory / f"{build_file_stem(self._directory, 'curve', term_name, '.csv')}.csv"
        write_csv(fit.curve(term_name).join(band), path, include_index=False)


def build_file_stem(directory: Path, prefix: str, term_name: str, suffix: str) -> str:
    """Return a stem of word characters that is unique in `directory`, ignoring letter case."""
    stem = prefix + "_" + re.sub(r"\W+", "_", term_name).strip("_")[:MAX_FILENAME_TERM_LENGTH]
    existing_filenames = {path.name.lower() for path in directory.iterdir()}
    while (stem + suffix).lower() in existing_filenames:
        stem += "_"
    return stem


def save_figure(axes: Axes | np.ndarray, path: Path) -> float:
    """Save as PNG and close the figure that contains `axes`. Return its width in inches."""
    from matplotlib import pyplot

    figure = np.asarray(axes).flat[0].figure
    figure.savefig(path, format="png", dpi=FIGURE_DPI, pil_kwargs={"compress_level": PNG_COMPRESSION_LEVEL})
    pyplot.close(figure)
    return figure.get_figwidth()


@contextmanager
def write_report(
    output_directory: Path, model: Model, result: Fit | Estimate | Sweep, *, include_data: bool = True
) -> Iterator[Report]:
    """Yield a `Report`. If the block succeeds, publish it in `output_directory` with the saved `result`."""
    with stage_output(output_directory) as staging_directory:
        report = Report(staging_directory, model, result)
        yield report
        result.save(staging_directory / RESULT_FILENAME, include_data=include_data)
        (staging_directory / REPORT_FILENAME).write_text(report.render_html(), encoding="utf-8")
