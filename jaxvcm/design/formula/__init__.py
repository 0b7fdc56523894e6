"""Parsing of formulas: tokens, expressions and terms."""
