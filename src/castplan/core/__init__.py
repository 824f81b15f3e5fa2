"""Decides each op's precision. Pure: no tensors, no torch."""
