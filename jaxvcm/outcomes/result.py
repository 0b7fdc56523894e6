"""The result of `fit_outcomes`."""

from __future__ import annotations  # lets inspect.signature work without the TYPE_CHECKING imports

import os
import warnings
import zlib
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from jaxvcm.design.spec import Term
from jaxvcm.errors import DataError, check_choice, check_count, format_suggestion
from jaxvcm.options import EffectScale, NullHypothesis
from jaxvcm.outcomes.curves import compute_curve_tables, find_curve_term
from jaxvcm.outcomes.record import FITTED_STATUSES, OutcomeRecord
from jaxvcm.posterior.marginals import SUMMARY_COLUMNS
from jaxvcm.results.curve_display import Section
from jaxvcm.results.display import Display, TableDisplayMixin
from jaxvcm.results.estimate import Estimate
from jaxvcm.statistics.curves import Points, resolve_points
from jaxvcm.statistics.points import decode_points

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from jaxvcm.plotting.figures import AxesArgument

DISPLAYED_OUTCOME_COUNT = 10
DISCOVERY_RATE = 0.05


def compute_checksums(y: np.ndarray) -> list[int]:
    return [zlib.crc32(each) for each in y]


def compute_q_values(p_values: np.ndarray) -> np.ndarray:
    """Return the adjusted p-values of Benjamini and Hochberg (1995). NaN is not counted as a test."""
    order = np.argsort(p_values)[: np.count_nonzero(~np.isnan(p_values))]
    scaled = p_values[order] * len(order) / np.arange(1, len(order) + 1)
    q_values = np.full(len(p_values), np.nan)
    q_values[order] = np.minimum.accumulate(scaled[::-1])[::-1]
    return q_values


class OutcomeFits(TableDisplayMixin):
    """The fits of one formula to many outcomes, from `fit_outcomes`.

    `fits[name]` is that outcome's `Estimate`, with its predictions, checks and warnings. It is fitted on access, since
    keeping thousands would take gigabytes. Iteration yields the names.

    - `formula` (str): the right-hand side.
    - `names` (pandas Index): the outcomes' names.
    """

    def __init__(self, record: OutcomeRecord):
        self.record = record

    @property
    def formula(self) -> str:
        return self.record.formula

    @property
    def names(self) -> pd.Index:
        return self.record.names

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self.names)

    def __contains__(self, name: Hashable) -> bool:
        return name in self.names

    def __getitem__(self, name: Hashable) -> Estimate:
        record = self.record
        index = self._find_outcomes([name])
        if record.statuses[index[0]] not in FITTED_STATUSES:
            raise DataError(f"The outcome {name!r} was not fitted. {record.messages[index[0]]}")
        if record.inputs is None:
            raise DataError("An Estimate needs the data, but this result was saved with include_data=False.")
        if compute_checksums(record.inputs.read_outcomes(index)) != record.checksums[index].tolist():
            raise DataError(f"The values of {name!r} have changed since the fit. Pass fit_outcomes a copy of them.")
        with warnings.catch_warnings(action="ignore"):  # `fit_outcomes` has emitted those of the design
            model = record.inputs.build_model(index[0])
        return model.optimize()

    def summary(self, term: str | None = None) -> pd.DataFrame:
        """Return a DataFrame with a row for each outcome, in their order.

        `term` (str) names a varying term. By default there is a row for each outcome and each term of the formula.

        The columns are `term`; `edf`, `p_zero`, `p_constant` and `p_linear`, as in `Estimate.terms`; `q_zero`,
        `q_constant` and `q_linear`, the false-discovery rates over the fitted outcomes (Benjamini-Hochberg); `status`,
        which is `"ok"`, `"gaps"`, `"constant"` or `"failed"`; `errors`, the error model unless it is the textbook one;
        and `message`, the reason for the status.
        """
        structure = self.record.structure
        terms = [each for each in structure.spec.terms if each.parent_term is None]
        tables = [self._summarize_term(each) for each in (terms if term is None else structure.find_tested_terms(term))]
        return pd.concat(tables).iloc[np.arange(len(tables) * len(self)).reshape(len(tables), -1).T.ravel()]

    def curve(
        self,
        term: str | None = None,
        at: Points | None = None,
        prob: float = 0.95,
        scale: EffectScale = "link",
        outcomes: Sequence[Hashable] | None = None,
    ) -> pd.DataFrame:
        """Return a long DataFrame of curves: `outcome`, the modifier, `estimate`, `sd`, `lower` and `upper`.

        `term`, `at`, `prob` and `scale` are as in `Estimate.curve`. `outcomes` (list of names) defaults to all. Values
        are NaN for an outcome that was not fitted, and beyond the range of the rows where an outcome has values.
        """
        structure = self.record.structure
        _, found_term = find_curve_term(structure, term)
        z = resolve_points(structure, found_term, at)
        index = np.arange(len(self)) if outcomes is None else self._find_outcomes(outcomes)
        tables = compute_curve_tables(self.record, term, z, index, prob, scale)
        points = pd.DataFrame(decode_points(structure.spec.factors[found_term.modifier], z))
        points = points.rename(columns=lambda name: f"`{name}`" if name in (*SUMMARY_COLUMNS, "outcome") else name)
        table = points.take(np.tile(np.arange(len(z)), len(index))).reset_index(drop=True)
        table.insert(0, "outcome", self.names[index].repeat(len(z)))
        return table.assign(**dict(zip(SUMMARY_COLUMNS, tables.reshape(len(tables), -1))))

    def plot(
        self,
        term: str | None = None,
        *,
        top: int = 9,
        outcomes: Sequence[Hashable] | None = None,
        null: NullHypothesis = "constant",
        prob: float = 0.95,
        ax: AxesArgument = None,
    ) -> np.ndarray:
        """Plot the curves of the `top` outcomes with the smallest p-values against `null`, or those of `outcomes`.

        `term` and `prob` are as in `curve`. Draws on the Matplotlib axes `ax`, or on new axes, and returns them.
        """
        from jaxvcm.plotting.outcomes import plot_outcome_curves

        found_term, z, index, q_values = self._select_curves(term, top, outcomes, null)
        tables = compute_curve_tables(self.record, term, z, index, prob, "link")
        return plot_outcome_curves(self.record.structure, found_term, z, tables, q_values, ax)

    def plot_heatmap(
        self,
        term: str | None = None,
        *,
        top: int = 50,
        outcomes: Sequence[Hashable] | None = None,
        null: NullHypothesis = "constant",
        standardize: bool = True,
        ax: AxesArgument = None,
    ) -> Axes:
        """Plot curves as the rows of a heat map, ordered by the position of their peaks.

        With `standardize`, each curve has a mean of 0 and an sd of 1. The other arguments are as in `plot`.
        """
        from jaxvcm.plotting.outcomes import plot_outcome_heatmap

        found_term, z, index, q_values = self._select_curves(term, top, outcomes, null)
        curves = compute_curve_tables(self.record, term, z, index, 0.95, "link")[0]
        return plot_outcome_heatmap(self.record.structure, found_term, z, curves, q_values.index, standardize, ax)

    def save(self, path: str | os.PathLike[str], include_data: bool = True) -> None:
        """Write one netCDF file that `jaxvcm.load` can open.

        - `path` (str or path): the file, which is replaced atomically.
        - `include_data` (bool): whether to store the predictors and outcomes, which only `fits[name]` needs.
        """
        from jaxvcm.outcomes.storage import write_outcomes

        write_outcomes(self.record, path, include_data)

    def _find_outcomes(self, names: Sequence[Hashable]) -> np.ndarray:
        names = [names] if np.isscalar(names) else list(names)  # type: ignore[list-item]
        index = self.names.get_indexer(pd.Index(names, tupleize_cols=False))
        if not names:
            raise DataError("outcomes is empty. Name at least one, or leave it out.")
        if (index < 0).any():
            name = names[np.argmin(index)]
            raise DataError(f"There is no outcome {name!r}. {format_suggestion(name, self.names)}")
        return index

    def _summarize_term(self, term: Term) -> pd.DataFrame:
        record = self.record
        term_names = [each.name for each in record.structure.spec.terms]
        check_choice("term", term.name, term_names)
        statistics = dict(zip(record.statistic_names, record.statistics[:, term_names.index(term.name)].T))
        q_values = {f"q{name[1:]}": compute_q_values(statistics[name]) for name in record.statistic_names[1:]}
        labels = {"status": record.statuses, "errors": record.error_models, "message": record.messages}
        return pd.DataFrame({"term": term.name} | statistics | q_values | labels, self.names)

    def _select_curves(
        self, name: str | None, top: int, outcomes: Sequence[Hashable] | None, null: NullHypothesis
    ) -> tuple[Term, np.ndarray, np.ndarray, pd.Series]:
        """Return the term, its grid, and the index and q-values of the outcomes to plot."""
        check_choice("null", null, NullHypothesis)
        _, term = find_curve_term(self.record.structure, name)
        if not term.basis.is_numeric or term.is_surface:
            raise DataError(f"{term.name} is not a curve along one numeric modifier. Use fits[name].plot() for it.")
        table = self._summarize_term(term)
        if outcomes is None:
            order = np.lexsort([-table["edf"], table[f"p_{null}"]])
            index = order[table["status"].isin(FITTED_STATUSES).to_numpy()[order]][: check_count("top", top)]
        else:
            index = self._find_outcomes(outcomes)
        edges = np.array(term.basis.edges)
        z = np.interp(np.linspace(0, len(edges) - 1, len(term.basis.build_grid())), np.arange(len(edges)), edges)
        return term, z, index, table[f"q_{null}"].iloc[index]

    def _build_display(self) -> Display:
        record = self.record
        table = self.summary()
        statuses = ", ".join(f"{count:,} {status}" for status, count in Counter(record.statuses).most_common())
        heading = (
            f"OutcomeFits: {self.formula}\n{record.structure.family.label}, {record.structure.row_count:,} rows, "
            f"{len(self):,} outcomes ({statuses})"
        )
        counts = (table["q_constant"] < DISCOVERY_RATE).groupby(table["term"].to_numpy(), sort=False).sum()
        notes = [
            f"{term} varies in {count:,} outcomes, at a false-discovery rate of {DISCOVERY_RATE:.0%}."
            for term, count in counts.items()
        ]
        top = table.dropna(subset="edf").sort_values("p_constant", kind="stable").head(DISPLAYED_OUTCOME_COUNT)
        columns = ["term", "edf", "q_zero", "q_constant", "q_linear", "status"]
        return Display(heading, Section("The strongest evidence of variation", top[columns]), notes)
