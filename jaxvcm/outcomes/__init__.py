"""One formula fitted to many outcomes."""
