"""The public result classes, which wrap records."""
