"""Mode finding, sampling and covariances, on arrays only. Failures are returned as a `Status`."""
