"""Markov chain Monte Carlo: the kernel interface, NUTS, the batched driver and retries."""
