"""Replacement of a problem's input columns by arrays that may be traced."""

from collections.abc import Mapping
from dataclasses import replace

from jaxvcm.core.arrays import Array
from jaxvcm.core.noise import Noise
from jaxvcm.core.problem import Problem, UniformErrors


def replace_inputs(problem: Problem, inputs: Mapping[str, Array], *, keep_error_model: bool = False) -> Problem:
    """The problem with numeric columns replaced, wherever the formula or the offset uses them.

    `inputs` maps a column's name to values of shape `(rows,)`, in which the result is differentiable. Rows that the
    model dropped may be included. Edges, centers and priors stay as they are, except that the edges of a long-tailed
    modifier are translated with its densest values. Beyond its edges a curve continues as a straight line, or repeats
    if it is cyclic.

    An error model that `"auto"` chose describes the residuals of the old columns, misfit included. It is replaced by
    uniform, independent errors unless `keep_error_model` is set or the `Model` names a `dispersion` or `correlation`.
    """
    if problem.encoder is None:
        raise ValueError("This Problem has no formula to apply to inputs. Get it from Model.problem().")
    encoder, rows = problem.encoder.replace_inputs(problem.rows, inputs)
    problem = replace(problem, encoder=encoder, rows=rows)
    if keep_error_model or problem.uniform_errors is None:
        return problem
    return _apply_uniform_errors(problem, problem.uniform_errors)


def _apply_uniform_errors(problem: Problem, errors: UniformErrors) -> Problem:
    prior, rows = problem.prior, problem.rows
    if problem.has_latent_effects:
        blocks = prior.blocks[: errors.block_count]
        rows = replace(rows, bases=rows.bases[: len(blocks) - len(prior.blocks)])
        prior = replace(prior, blocks=blocks, block_diagonal_term_count=errors.block_diagonal_term_count)
    return replace(
        problem,
        rows=rows,
        prior=prior,
        weights=problem.weights * errors.weight_factor,
        trials=problem.trials * errors.trial_factor,
        noise=None if errors.sd is None else Noise(errors.sd),
        uniform_errors=None,
        has_latent_effects=False,
    )
