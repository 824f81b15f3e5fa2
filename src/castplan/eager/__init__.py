"""Pins, plans and audits on the original Python model."""
