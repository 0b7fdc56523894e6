"""The sets of group terms that are written in one pair of parentheses, as in `(1 + x | g)`."""

from itertools import groupby

from jaxvcm.core.group_correlations import CorrelatedBlocks
from jaxvcm.design.columns import format_product
from jaxvcm.design.formula.terms import get_group_name
from jaxvcm.design.spec import Spec

LKJ_CONCENTRATION = 1.0  # uniform over correlation matrices


def find_correlated_blocks(spec: Spec) -> tuple[CorrelatedBlocks, ...]:
    """Return each set with its default prior. A set's terms are consecutive."""
    sets = []
    for key, members in groupby(spec.terms, lambda term: term.correlation_set):
        terms = list(members)
        if key is not None and len(terms) > 1:
            labels = tuple(format_product(term.covariate, spec.factors) for term in terms)
            blocks = CorrelatedBlocks({}, spec.get_block_index(terms[0]), labels, get_group_name(terms[0].modifier))
            sets.append(blocks.replace_concentration(LKJ_CONCENTRATION))
    return tuple(sets)


def get_correlation_names(spec: Spec) -> list[str]:
    return [name for blocks in find_correlated_blocks(spec) for name in blocks.names]
