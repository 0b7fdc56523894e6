"""Matplotlib figures, as functions of records."""
