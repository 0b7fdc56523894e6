"""Removal from a curve s(z) of the functions of z that ordinary columns already hold.

With vc(z, along=g) the mean slope of z is a column, and s(z) could represent the same line. Making s(z) orthogonal to
it identifies both, and leaves the functions that the model can represent as they are.
"""

from dataclasses import replace

import numpy as np

from jaxvcm.core.arrays import get_block_slices
from jaxvcm.core.priors import ModelPrior
from jaxvcm.design.formula.terms import get_source_columns
from jaxvcm.design.spec import Spec, Term
from jaxvcm.linalg.gram import Gram

MIN_LINE_R_SQUARED = 1 - 1e-6
MIN_CURVE_R_SQUARED = 0.999
MIN_RELATIVE_VARIANCE = 1e-11  # To a column's mean square; below it the column is constant.
INTERPOLATION_PENALTY = 1e-8  # Relative; it only determines the coefficients that no row uses.


class _CurveGram:
    """The inner products of a curve s(z) with itself and with the ordinary columns."""

    def __init__(self, spec: Spec, term: Term, gram: Gram):
        spans = get_block_slices(spec.block_sizes)
        span = spans[spec.get_block_index(term)]
        self.matrix = gram.dense[span, span]
        self.cross_matrix = gram.dense[spans[0], span]
        self._column_squares = np.diagonal(gram.dense)[spans[0]]
        self._constant = term.basis.compute_constant_direction()
        self._total_weight = self._constant @ self.matrix @ self._constant

    def center(self, coefficients: np.ndarray) -> np.ndarray:
        return coefficients - self._constant * (self._constant @ self.matrix @ coefficients) / self._total_weight

    def compute_r_squared(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the squared correlation of each column with a centered curve; 0 if either is constant."""
        centered_squares = self._column_squares - (self.cross_matrix @ self._constant) ** 2 / self._total_weight
        denominator = centered_squares * (coefficients @ self.matrix @ coefficients)
        is_defined = (centered_squares > MIN_RELATIVE_VARIANCE * self._column_squares) & (denominator > 0)
        return (self.cross_matrix @ coefficients) ** 2 / np.where(is_defined, denominator, np.inf)

    def fit_column(self, column_index: int) -> np.ndarray:
        """Return the coefficients of the centered least-squares curve through a column."""
        differences = np.diff(np.eye(len(self.matrix)), n=2, axis=0)
        penalty = INTERPOLATION_PENALTY * np.trace(self.matrix) * differences.T @ differences
        return self.center(np.linalg.lstsq(self.matrix + penalty, self.cross_matrix[column_index])[0])


def remove_redundant_trends(spec: Spec, prior: ModelPrior, gram: Gram) -> ModelPrior:
    """Return `prior` with each s(z) orthogonal, over the rows, to the columns that are functions of z."""
    blocks = list(prior.blocks)
    for term in _get_curves(spec):
        curve_gram = _CurveGram(spec, term, gram)
        if not (trends := _find_trends(spec, term, curve_gram)):
            continue
        block_index = spec.get_block_index(term)
        transform = blocks[block_index].transform
        directions = np.array([trend / np.sqrt(trend @ curve_gram.matrix @ trend) for trend in trends])
        loadings = directions @ curve_gram.matrix
        projection = directions.T @ np.linalg.lstsq(loadings @ directions.T, loadings @ transform)[0]
        blocks[block_index] = replace(blocks[block_index], transform=transform - projection)
    return replace(prior, blocks=tuple(blocks))


def count_removed_unpenalized_trends(spec: Spec, gram: Gram) -> int:
    """Return the number of unpenalized innovations that have no effect after `remove_redundant_trends`."""
    return sum(
        len(_find_lines(term, _CurveGram(spec, term, gram))[0])
        for term in _get_curves(spec)
        if term.basis.has_unpenalized_trend
    )


def _get_curves(spec: Spec) -> list[Term]:
    return [term for term in spec.terms if not term.covariate and term.basis.can_be_linear]


def _find_lines(term: Term, curve_gram: _CurveGram) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the coefficients of each centered line in a modifier that a column holds, and the mask of such columns."""
    lines = list(map(curve_gram.center, term.basis.compute_linear_directions()))
    is_collinear = np.array([curve_gram.compute_r_squared(line) > MIN_LINE_R_SQUARED for line in lines])
    return [line for line, mask in zip(lines, is_collinear) if mask.any()], is_collinear.any(axis=0)


def _find_trends(spec: Spec, term: Term, curve_gram: _CurveGram) -> list[np.ndarray]:
    """Return the coefficients of a column that is linear in z, and of mean slopes such as that of vc(log(z), ...)."""
    trends, is_linear = _find_lines(term, curve_gram)
    for other in spec.terms if term.basis.is_penalized else ():
        if other.mean_column is None or is_linear[other.mean_column]:
            continue
        sources = [source for source, _ in other.covariate]
        data_columns = {name for source in sources for name in get_source_columns(source)}
        is_numeric = not any(spec.factors[source].levels for source in sources)
        if is_numeric and data_columns and data_columns <= set(get_source_columns(term.modifier)):
            trend = curve_gram.fit_column(other.mean_column)
            if curve_gram.compute_r_squared(trend)[other.mean_column] > MIN_CURVE_R_SQUARED:
                trends.append(trend)
    return trends
