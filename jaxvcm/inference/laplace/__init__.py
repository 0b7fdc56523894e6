"""The Laplace approximation: a quadratic expansion of the log-likelihood, and the solver for its center."""
