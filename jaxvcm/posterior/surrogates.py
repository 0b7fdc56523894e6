"""What the check of a sampler's surrogate density found."""

from typing import NamedTuple


class SurrogateCheck(NamedTuple):
    """The comparison of one surrogate with the exact posterior.

    - `row_count` (int): the rows in the density that the draws follow.
    - `log_ratio_sd` (float): the sd, over draws, of the log ratio of the exact density to that one. It is 0 if that
      density has all rows.
    - `acceptance_rate` (float): that of the Metropolis-Hastings correction, or NaN if there was none.
    - `passed` (bool): whether the draws were kept.
    """

    row_count: int
    log_ratio_sd: float
    acceptance_rate: float
    passed: bool

    def describe(self) -> str:
        findings = [f"its log ratio to the exact density has sd {self.log_ratio_sd:.2g}"] * (self.log_ratio_sd > 0)
        findings += [f"{self.acceptance_rate:.0%} of its proposals were accepted"] * (self.acceptance_rate >= 0)
        outcome = "passed its check" if self.passed else "failed its check and was replaced"
        return f"A surrogate on {self.row_count:,} rows {outcome}: {'; '.join(findings) or 'it was not finite'}."
