"""Captures a model of each kind, runs it under a plan, and rewrites it."""
