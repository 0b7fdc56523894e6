"""How a solver or a sampler ended."""

from enum import Enum, auto


class Status(Enum):
    CONVERGED = auto()
    MAX_ITERATIONS = auto()
    STALLED = auto()  # the optimizer diverged or used up its steps
    SEPARATED = auto()  # the maximum-likelihood estimate is infinite
    NOT_FINITE = auto()  # the density could not be evaluated
    DIVERGED = auto()  # a NUTS transition diverged
    UNMIXED = auto()  # R-hat is above its limit
    REJECTED = auto()  # the correction of a surrogate accepted too few proposals, or did not mix
