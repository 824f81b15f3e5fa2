"""Runs a saved file, whoever made it, and compares it with the FP32 model."""
