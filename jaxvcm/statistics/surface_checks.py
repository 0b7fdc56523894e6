"""The checks that a surface has cells small enough for the data."""

from collections.abc import Iterator

import numpy as np
from scipy.special import ndtr

from jaxvcm.design.spec import Term
from jaxvcm.records import ModelRecord
from jaxvcm.runtime.precision import use_host_precision
from jaxvcm.statistics.findings import REPORT_ALPHA, Finding
from jaxvcm.statistics.hypotheses import compute_term_edf
from jaxvcm.statistics.noise_checks import build_residual_sample

MAX_EDF_FRACTION = 0.75  # of a term's innovations
MAX_SEARCHED_ROWS = 50_000
MAX_ABSOLUTE_RESIDUAL = 3.0  # in sds
MIN_NEIGHBOR_CORRELATION = 0.1


def check_surfaces(record: ModelRecord) -> Iterator[Finding]:
    design = record.require_design("check()")
    surfaces = [term for term in design.spec.terms if term.is_surface]
    for term in surfaces:
        innovation_count = design.prior.innovation_sizes[design.spec.get_block_index(term)]
        if term.basis.is_penalized and (edf := compute_term_edf(record, term)) > MAX_EDF_FRACTION * innovation_count:
            yield Finding(
                kind="coarse surface",
                message=f"{term.name} uses {edf:.0f} of the {innovation_count} degrees of freedom that its cells "
                "allow, so it may miss finer detail, where its intervals would be too narrow.",
                remedy=f"Add {_format_finer_options(term)} to the term.",
                serious=False,
            )
    if record.errors.rows.has_latent_effects or record.errors.cluster_counts:
        return
    for term in {term.modifier: term for term in surfaces}.values():
        yield from _check_neighbors(record, term)


def _check_neighbors(record: ModelRecord, term: Term) -> Iterator[Finding]:
    """Test the correlation of each residual with that of the nearest row, which the fit biases toward zero or below."""
    from scipy.spatial import KDTree

    with use_host_precision():
        sample = build_residual_sample(record)
    rows = slice(None, None, -(-len(sample.eta) // MAX_SEARCHED_ROWS))
    residuals = np.atleast_2d(sample.residuals).T[rows]  # an outcome with classes has a column for each
    residuals = residuals - residuals.mean(axis=0)
    residuals = np.clip(residuals / (residuals.std() or 1), -MAX_ABSOLUTE_RESIDUAL, MAX_ABSOLUTE_RESIDUAL)
    residuals -= residuals.mean(axis=0)
    points = sample.design.data.get_modifier_values(term.modifier, rows)
    # The jitter selects among tied rows at random, so that their order in the frame has no effect.
    points = points / (points.std(axis=0) + np.finfo(float).tiny)
    points = points + np.random.default_rng(0).normal(scale=1e-7, size=points.shape)
    neighbors = KDTree(points).query(points, [2])[1][:, 0]
    pairs = np.unique(np.sort(np.column_stack([np.arange(len(points)), neighbors])), axis=0)
    products = residuals[pairs].prod(axis=1).mean(axis=1)
    correlation = products.mean() / (residuals.var() or 1)
    if correlation > MIN_NEIGHBOR_CORRELATION and ndtr(-products.sum() / np.linalg.norm(products)) < REPORT_ALPHA:
        yield Finding(
            kind="spatial correlation",
            message=f"the residuals of nearest neighbors in {sample.design.spec.factors[term.modifier].name} have "
            f"correlation {correlation:.2f}, so surfaces are rougher and intervals narrower than they should be.",
            remedy=f"Name small areas with cluster=, or add {_format_finer_options(term)} to the term.",
            serious=False,
        )


def _format_finer_options(term: Term) -> str:
    bin_count = 2 * max(margin.bin_count for margin in term.basis.margins)
    return f"bins={bin_count}, smooth='adaptive'" if term.basis.is_penalized else f"bins={bin_count}"
