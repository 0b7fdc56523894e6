"""The part of a predictor's uncertainty that the coefficients do not hold: new groups, and absorbed effects."""

from dataclasses import replace
from itertools import groupby

import numpy as np

from jaxvcm.design.absorption.levels import gather_level_values
from jaxvcm.design.correlated_terms import find_correlated_blocks
from jaxvcm.design.data.observations import Observations
from jaxvcm.design.group_curves import compute_group_loadings
from jaxvcm.design.term_bases import NEW_GROUP
from jaxvcm.posterior.marginals import GaussianMarginal, Marginal
from jaxvcm.records import ModelRecord


def add_level_effects(eta: Marginal, record: ModelRecord, data: Observations) -> Marginal:
    """Return the marginal `eta` of the rows of `data`, with that uncertainty added."""
    return _add_new_group_effects(_add_absorbed_uncertainty(eta, record, data), record, data)


def _add_absorbed_uncertainty(eta: Marginal, record: ModelRecord, data: Observations) -> Marginal:
    """Given the coefficients, a level's effect has about the variance of a mean of its rows."""
    spec = record.structure.spec
    effects = spec.absorbed_effects
    if effects is None:
        return eta
    variance = sum(1 / weights for weights in gather_level_values(spec, effects, data.values, effects.level_weights))
    # Each factor's term includes the variance of the intercept, which the coefficients already hold.
    variance = variance - len(effects.sources) ** 2 / effects.level_weights.sum()
    sigma = record.get_family_parameter_draws().get("sigma", np.array([record.errors.sigma]))
    noisy = eta.add_noise(np.sqrt(np.maximum(variance, 0)), sigma, "absorbed")
    if isinstance(noisy, GaussianMarginal) and noisy.is_plug_in:  # the estimate is not averaged over it
        return replace(noisy, noise_variance=0.0)
    # The posterior mean of a level's rate is its estimate, so that of the log rate is lower.
    return noisy if record.structure.family.link.is_identity else noisy.shift(-variance * np.mean(sigma**2) / 2)


def _add_new_group_effects(eta: Marginal, record: ModelRecord, data: Observations) -> Marginal:
    """Add the effects of a new draw from the population of groups to the rows whose group was not fitted."""
    spec = record.structure.spec
    draws = record.posterior.flat_hyperparameters
    correlated_sets = {blocks.block_index: blocks for blocks in find_correlated_blocks(spec)}
    for _, members in groupby(
        spec.terms, lambda term: term.name if term.correlation_set is None else term.correlation_set
    ):
        terms = list(members)
        if terms[0].basis.is_numeric or not (is_new := data.values[terms[0].modifier] == NEW_GROUP).any():
            continue
        loadings = np.array([is_new * loading for term in terms for loading in compute_group_loadings(term, data)])
        scales = np.array(
            [draws[f"{term.name}.{suffix}"] for term in terms for suffix in term.basis.get_scale_suffixes()]
        )
        if (blocks := correlated_sets.get(spec.get_block_index(terms[0]))) is not None:
            # Rotating by the posterior mean of the covariance makes the components independent.
            covariance = np.mean(blocks.build_matrix(draws) * scales.T[:, None] * scales.T[:, :, None], axis=0)
            sd = np.sqrt(np.diagonal(covariance))
            eigenvalues, eigenvectors = np.linalg.eigh(covariance / sd / sd[:, None])
            loadings = (eigenvectors * sd[:, None]).T @ loadings
            scales = np.sqrt(np.maximum(eigenvalues, 0))[:, None]
        for index, (loading, scale) in enumerate(zip(loadings, scales)):
            eta = eta.add_noise(loading, scale, f"{terms[0].name}[{index}]" if index else terms[0].name)
    return eta
