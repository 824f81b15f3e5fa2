"""Frontends capture a model, run it under a plan, and rewrite it."""
