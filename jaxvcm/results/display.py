"""Text and HTML representations of results."""

import html
from abc import ABC, abstractmethod
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxvcm.core.scale_models import get_scale_site
from jaxvcm.core.surface_smoothing import get_length_scale_site
from jaxvcm.design.description import describe_absorption
from jaxvcm.design.structure import ModelStructure
from jaxvcm.errors import format_list
from jaxvcm.records import CurveRecord
from jaxvcm.results.curve_display import Section, build_curve_sections, build_test_sections

MAX_DISPLAYED_ROWS = 120
MIN_FIXED_POINT_VALUE = 100
MAX_FIXED_POINT_VALUE = 1e9
MAX_DUMMIES_BESIDE_CURVES = 4  # of one factor
MAX_DUMMIES = 20


class Display(NamedTuple):
    """The curves of `record` and their tests come first. `folded` is only counted in text, and collapsed in HTML."""

    heading: str
    section: Section
    notes: list[str]
    record: CurveRecord | None = None
    folded: Section | None = None

    def build_sections(self) -> list[Section]:
        if self.record is None:
            return [self.section]
        return [*build_curve_sections(self.record), *build_test_sections(self.record), self.section]


class TableDisplayMixin(ABC):
    """Implements `repr` and the notebook representation from `_build_display`."""

    @abstractmethod
    def _build_display(self) -> Display: ...

    def __repr__(self) -> str:
        display = self._build_display()
        tables = [
            f"{title}\n{table.to_string(float_format=format_number, max_rows=MAX_DISPLAYED_ROWS)}"
            if len(table)
            else title
            for title, table in display.build_sections()
        ]
        folded_notes = [] if display.folded is None else [f"summary() also has {display.folded.title}."]
        return "\n".join(["\n\n".join([display.heading, *tables]), *folded_notes, *display.notes])

    def _repr_html_(self) -> str:
        display = self._build_display()
        parts = [render_paragraph(display.heading), *map(render_section, display.build_sections())]
        if display.folded is not None:
            parts.append(render_details(display.folded.title, render_table(display.folded.table)))
        return "".join([*parts, *map(render_paragraph, display.notes)])


def build_parameter_display(heading: str, record: CurveRecord, summary: pd.DataFrame, notes: list[str]) -> Display:
    table, folded = fold_summary(record.structure, summary)
    return Display(
        heading, Section("Parameters", table), [*describe_absorption(record.structure.spec), *notes], record, folded
    )


def fold_summary(structure: ModelStructure, summary: pd.DataFrame) -> tuple[pd.DataFrame, Section | None]:
    """Split off the terms' coefficients and scales, and the dummies of each large factor."""
    spec = structure.spec
    dummy_names: dict[str, list[str]] = defaultdict(list)
    prefixes = structure.split_classes()
    for column in spec.columns:
        names = [name for prefix in prefixes if (name := prefix + column.name) in structure.reported_maps]
        if any(index is not None for _, index in column.product):
            dummy_names[":".join(spec.factors[source].name for source, _ in column.product)] += names
    max_count = len(prefixes) * (MAX_DUMMIES_BESIDE_CURVES if spec.terms else MAX_DUMMIES)
    folded_dummies = {factor_name: names for factor_name, names in dummy_names.items() if len(names) > max_count}
    descriptions = [f"{len(names):,} dummies of {factor_name}" for factor_name, names in folded_dummies.items()]
    is_folded = np.array(summary.index.isin([name for names in folded_dummies.values() for name in names]))
    if term_row_count := len(structure.reported_names) - structure.reported_column_count:
        is_folded[-term_row_count:] = True
        descriptions.append(f"{term_row_count:,} coefficients of the varying terms")
    scale_names = [get_scale_site(term.name) for term in spec.terms if term.basis.is_numeric]
    scale_names += [get_length_scale_site(term.name, spec.factors[term.modifier].name) for term in spec.marginal_terms]
    is_smoothing_scale = summary.index.isin(scale_names)
    if is_smoothing_scale.any():
        is_folded |= is_smoothing_scale
        descriptions[-1] += " and their smoothing scales"
    summary = summary.rename_axis(None)
    return summary[~is_folded], Section(format_list(descriptions), summary[is_folded]) if descriptions else None


def render_paragraph(text: str) -> str:
    return f"<p>{html.escape(text).replace('\n', '<br>')}</p>"


def render_table(table: pd.DataFrame) -> str:
    return table.to_html(float_format=format_number, border=0, na_rep="", max_rows=MAX_DISPLAYED_ROWS)


def render_section(section: Section) -> str:
    return render_paragraph(section.title) + (render_table(section.table) if len(section.table) else "")


def render_details(title: str, content_html: str) -> str:
    return f"<details><summary>{html.escape(title)}</summary>{content_html}</details>"


def format_number(value: float) -> str:
    return f"{value:.1f}" if MIN_FIXED_POINT_VALUE <= abs(value) < MAX_FIXED_POINT_VALUE else f"{value:.4g}"
