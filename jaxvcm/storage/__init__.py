"""Saving and loading records. docs/storage.md describes the file format."""
