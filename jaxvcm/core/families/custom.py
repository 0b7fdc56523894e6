"""A family defined by the user's NumPyro distribution, from which its support and smoothness are derived."""

from collections.abc import Callable, Mapping
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from jaxvcm.core.arrays import Array, Values
from jaxvcm.core.families.base import ParameterSpec, ResponseFamily, SupportRule
from jaxvcm.core.families.smoothness import has_kink
from jaxvcm.core.links import LINKS
from jaxvcm.errors import check_choice
from jaxvcm.options import LinkName

PRIOR_SAMPLE_COUNT = 101
PROBE_ETA = 0.5


class Family(ResponseFamily):
    """A likelihood of your own, for `Model(..., family=)`.

    `distribution(eta, **parameters)` returns the NumPyro distribution of the outcome, which may be discrete or have
    a kink. `parameters` maps the name of each further scalar parameter to its prior. `link` (`"identity"`, `"log"`
    or `"logit"`) relates `eta` to the outcome's mean, for predictions and default priors.
    """

    def __init__(
        self,
        name: str,
        distribution: Callable[..., dist.Distribution],
        parameters: Mapping[str, dist.Distribution] | None = None,
        link: LinkName = "identity",
    ):
        check_choice("link", link, LINKS)
        self.name = name
        self.distribution = distribution
        self.parameters = dict(parameters or {})
        self.link = LINKS[link]

    def __eq__(self, other: object) -> bool:
        """The priors are traced data, so only the function and the parameters' names identify a program."""
        return isinstance(other, Family) and self._get_key() == other._get_key()

    def __hash__(self) -> int:
        return hash((self.name, self.link))

    def _get_key(self) -> tuple[object, ...]:
        return self.name, self.distribution, tuple(self.parameters), self.link

    @property
    def parameter_specs(self) -> Mapping[str, ParameterSpec]:
        return {name: self._build_parameter_spec(name) for name in self.parameters}

    def _build_parameter_spec(self, name: str) -> ParameterSpec:
        return ParameterSpec(
            support=self.parameters[name].support,
            build_prior=lambda unit: self.parameters[name],
            get_initial_value=lambda unit: self._prior_medians[name],
            log_search_radius=None,
        )

    @cached_property
    def _prior_medians(self) -> dict[str, float]:
        with jax.ensure_compile_time_eval():
            return {name: _compute_median(prior) for name, prior in self.parameters.items()}

    def _get_support(self) -> dist.constraints.Constraint:
        """Return the declared support, or the real line for a distribution that declares none."""
        with jax.ensure_compile_time_eval():
            support = self.build_distribution(jnp.asarray(PROBE_ETA), 1.0, self._prior_medians).support
        return dist.constraints.real if support is None or dist.constraints.is_dependent(support) else support

    def _has_fixed_support(self) -> bool:
        """Whether the bounds of the support do not depend on eta or on the parameters."""
        has_traced_bound: list[bool] = []

        def probe_support(eta: Array, parameters: Values) -> None:
            leaves = jax.tree.leaves(self.build_distribution(eta, 1.0, parameters).support)
            has_traced_bound.extend(isinstance(leaf, jax.core.Tracer) for leaf in leaves)

        jax.eval_shape(probe_support, PROBE_ETA, self._prior_medians)
        return not any(has_traced_bound)

    @cached_property
    def is_discrete(self) -> bool:
        return bool(self._get_support().is_discrete)

    @cached_property
    def is_smooth(self) -> bool:
        """Only a continuous outcome can have a kink that holds information."""
        parameters = self._prior_medians
        return self.is_discrete or not has_kink(lambda eta, y: self.log_prob(y, eta, 1.0, parameters))

    def get_support_rules(self, trials: Array, outcome_name: str, trials_name: str | None) -> list[SupportRule]:
        rules = super().get_support_rules(trials, outcome_name, trials_name)
        support = self._get_support()
        if not self._has_fixed_support():  # a bound that moves excludes no outcome
            return rules

        def contains(y: np.ndarray) -> np.ndarray:
            with jax.enable_x64(True):
                return np.asarray(support(y))

        return [*rules, SupportRule(f"in the support of the family {self.name!r}, {support}", contains)]

    def build_distribution(self, eta: Array, trials: Array, parameters: Values) -> dist.Distribution:
        return self.distribution(eta, **parameters)


def _compute_median(prior: dist.Distribution) -> float:
    """For a prior that cannot be sampled, such as an improper one, return the value that is 0 when unconstrained."""
    try:
        return float(np.median(prior.sample(jax.random.key(0, impl="threefry2x32"), (PRIOR_SAMPLE_COUNT,))))
    except NotImplementedError:
        return float(dist.biject_to(prior.support)(0.0))
