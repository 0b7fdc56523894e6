"""Statistics of fitted models, as functions of their records."""
