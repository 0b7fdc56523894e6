"""Containers for posteriors and their marginals, and diagnostics of draws."""
