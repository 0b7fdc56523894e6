"""The check of proportional odds: a score test that a covariate shifts all cutpoints of an ordinal outcome alike."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from jaxvcm.core.families.classes import ClassFamily
from jaxvcm.design.class_predictors import find_testable_classes
from jaxvcm.statistics.curvature_check import CheckSample, format_p_value
from jaxvcm.statistics.findings import REPORT_ALPHA, WARNING_ALPHA, Finding
from jaxvcm.statistics.hypotheses import INFORMATION_TOLERANCE
from jaxvcm.statistics.score_tests import run_score_test

MAX_TESTED_COLUMNS = 30  # of one term; a factor with more levels has too few rows in each cell
MAX_CONTRASTS = 3  # the linear, quadratic and cubic trends over the cutpoints
MIN_SERIOUS_SHARE = 0.01  # the statistic's excess over its degrees of freedom, for each row


def check_proportional_odds(sample: CheckSample) -> Iterator[Finding]:
    """Test the columns of each ordinary term and each numeric modifier, with a Bonferroni correction."""
    spec = sample.design.spec
    if not spec.layout.constant_count:
        return
    contrasts = _build_contrasts(sample)
    terms = {name: columns for name, columns in _find_columns(sample).items() if len(columns) <= MAX_TESTED_COLUMNS}
    if not (terms and len(contrasts)):
        return
    model = sample.build_working_model()
    cluster_ids = sample.find_cluster_ids()
    for name, columns in terms.items():
        added = (np.array(columns)[:, None, None] * contrasts[:, :, None]).reshape(-1, *model.derivatives.score.shape)
        result = run_score_test(
            model.compute_added_column_score(added, cluster_ids),
            np.eye(len(added)),
            is_ordered=False,
            residual_df=None,
            min_information=INFORMATION_TOLERANCE * len(sample.data),
        )
        if result.p_value < REPORT_ALPHA / len(terms):
            is_large = result.statistic - result.df > MIN_SERIOUS_SHARE * len(sample.data)
            yield Finding(
                kind="non-proportional odds",
                message=f"the effect of {name} differs between the cutpoints ({format_p_value(result.p_value)}), but "
                "the model holds it equal, so the probabilities of single classes are biased.",
                remedy="Use family='categorical', which gives each class its own effect.",
                serious=bool(is_large and result.p_value < WARNING_ALPHA / len(terms)),
            )


def _find_columns(sample: CheckSample) -> dict[str, list[np.ndarray]]:
    """Return the standardized columns of each term, by its name."""
    spec = sample.design.spec
    products = [column.product for column in spec.columns if column.product]
    products += [((term.modifier, None),) for term in spec.terms if term.basis.is_numeric and not term.covariate]
    terms = defaultdict(list)
    for product in dict.fromkeys(products):
        if all(source in sample.data.values for source, _ in product):
            values = sample.data.compute_product(product)
            name = ":".join(spec.factors[source].name for source, _ in product)
            terms[name].append((values - values.mean()) / (values.std() or 1))
    return terms


def _build_contrasts(sample: CheckSample) -> np.ndarray:
    """Return changes of the predictors that move the cutpoints unequally, but never the two of a small class."""
    design = sample.design
    family = design.family
    assert isinstance(family, ClassFamily)
    is_testable = find_testable_classes(design.spec, design.data)
    has_classes_on_both_sides = (np.cumsum(is_testable) > 1) & (np.cumsum(is_testable) < is_testable.sum())
    ranks = np.cumulative_sum((is_testable & has_classes_on_both_sides)[1:-1], include_initial=True)
    degree = min(ranks[-1], MAX_CONTRASTS)
    trends = np.polynomial.legendre.legvander(2 * ranks / max(ranks[-1], 1) - 1, degree)[:, 1:]
    return np.linalg.solve(family.log_odds_matrix, trends - trends.mean(axis=0)).T
