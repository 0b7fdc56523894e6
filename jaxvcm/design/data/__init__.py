"""Conversion and validation of the input table: frames, factors and observations."""
