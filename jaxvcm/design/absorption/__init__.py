"""Absorbed fixed effects: the rows and terms that they remove, and the projection of the design matrix."""
