"""Products with the design matrix and their factorizations."""
