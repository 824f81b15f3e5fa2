"""Measures the model: its ranges, a plan's error, and the speed of the kernels."""
