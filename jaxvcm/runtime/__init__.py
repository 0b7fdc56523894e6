"""Devices, precision, memory, threads and compilation."""
