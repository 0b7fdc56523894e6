"""Models of the noise: its dispersion and correlation, their detection and estimation, and the weights."""
