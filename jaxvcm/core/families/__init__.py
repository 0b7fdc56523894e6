"""Response distributions. A built-in family is one subclass of `ResponseFamily` and one entry of `FAMILIES`."""

from jaxvcm.core.families.base import ParameterSpec, ResponseFamily, SupportRule
from jaxvcm.core.families.bounded import Beta, Gamma
from jaxvcm.core.families.classes import Categorical, Ordinal
from jaxvcm.core.families.continuous import Gaussian, StudentT
from jaxvcm.core.families.counts import Bernoulli, Binomial, NegativeBinomial, Poisson
from jaxvcm.core.families.custom import Family
from jaxvcm.core.families.quantile import Quantile

__all__ = ["FAMILIES", "Family", "ParameterSpec", "ResponseFamily", "SupportRule"]

FAMILIES: dict[str, ResponseFamily] = {
    family.name: family for family in (Gaussian(), Bernoulli(), Binomial(), Poisson(), NegativeBinomial(), StudentT())
}
FAMILIES |= {family.name: family for family in (Gamma(), Beta(), Quantile(), Ordinal(), Categorical())}
