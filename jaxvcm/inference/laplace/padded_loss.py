"""Padding the marginal loss to a template's shapes, so that models with fewer bins reuse its compiled program.

Padded innovations and local scales are independent of the others, so they change the loss only by a constant.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxvcm.core.arrays import get_block_slices, pad_array
from jaxvcm.core.priors import ModelPrior, PriorMoments
from jaxvcm.inference.hyperparameters import HyperparameterTransform
from jaxvcm.inference.laplace.quadratic import Quadratic
from jaxvcm.inference.padding import pad_innovations
from jaxvcm.linalg.gram import Gram

_template: ContextVar[ModelPrior | None] = ContextVar("template", default=None)


@contextmanager
def pad_losses_to(template: ModelPrior) -> Iterator[None]:
    """Make `bind_loss` pad to the block sizes of `template`, in this thread."""
    token = _template.set(template)
    try:
        yield
    finally:
        _template.reset(token)


def bind_loss(
    program: Callable[..., Any], transform: HyperparameterTransform, quadratic: Quadratic, prior: ModelPrior
) -> Callable[[np.ndarray], Any]:
    """Return `program`, which has the signature of `differentiate_loss`, as a function of the position alone."""
    template = _template.get()
    if template is None or not _needs_padding(prior, template):
        arguments = jax.device_put((transform, quadratic, prior))
        return lambda position: program(position, *arguments)
    padded_prior = pad_innovations(prior, [prior, template])
    spans = get_block_slices(padded_prior.innovation_sizes)
    index = np.concatenate([span.start + np.arange(size) for span, size in zip(spans, prior.innovation_sizes)])
    padded_transform, position_index = _pad_transform(transform, padded_prior)
    padded_quadratic = _pad_quadratic(quadratic, index, spans[-1].stop)
    padded_arguments = jax.device_put((padded_transform, padded_quadratic, padded_prior))

    def evaluate(position: np.ndarray) -> Any:
        padded_position = _scatter(position, position_index, len(padded_transform))
        (loss, (values, moments)), gradient = jax.tree.map(np.asarray, program(padded_position, *padded_arguments))
        values = {name: each[: len(transform.origin[name])] if each.ndim else each for name, each in values.items()}
        return (loss, (values, PriorMoments(moments.loc[index], moments.sd[index]))), gradient[position_index]

    return evaluate


def _needs_padding(prior: ModelPrior, template: ModelPrior) -> bool:
    """Return whether `prior` is smaller than `template` and has only curves with Gaussian priors."""
    if len(prior.blocks) != len(template.blocks) or prior.block_diagonal_term_count or prior.correlated_blocks:
        return False
    for block, other in zip(prior.blocks, template.blocks):
        model = block.scale_model
        if block.non_gaussian or block.constrained is not None or type(model) is not type(other.scale_model):
            return False
        if len(block.scale) < len(other.scale) and not model.can_pad_to(other.scale_model):
            return False
    return any(size < other for size, other in zip(prior.innovation_sizes, template.innovation_sizes))


def _pad_transform(transform: HyperparameterTransform, prior: ModelPrior) -> tuple[HyperparameterTransform, np.ndarray]:
    """Return the transform for the padded `prior`, and the indices of the original positions in it."""
    hyperpriors = prior.get_hyperpriors()
    priors = {name: hyperpriors[name] if each.shape() else each for name, each in transform.priors.items()}
    origin = {
        name: pad_array(value, priors[name].shape()) if np.ndim(value) else value
        for name, value in transform.origin.items()
    }
    padded = HyperparameterTransform(priors, origin, np.eye(sum(map(np.size, origin.values()))))
    slices = padded.get_site_slices()
    index = np.concatenate([span.start + np.arange(np.size(transform.origin[name])) for name, span in slices.items()])
    padded.scale_matrix[np.ix_(index, index)] = transform.scale_matrix
    return padded, index


def _pad_quadratic(quadratic: Quadratic, index: np.ndarray, size: int) -> Quadratic:
    dense = np.zeros((size, size))
    dense[np.ix_(index, index)] = quadratic.gram.dense
    return replace(
        quadratic,
        gram=Gram(dense, np.zeros((0, 0, size)), np.zeros((0, 0, 0))),
        score=_scatter(quadratic.score, index, size),
        expansion_point=_scatter(quadratic.expansion_point, index, size),
    )


def _scatter(values: np.ndarray, index: np.ndarray, size: int) -> np.ndarray:
    result = np.zeros(size)
    result[index] = values
    return result
