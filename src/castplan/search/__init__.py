"""Measures each part's error and cost, solves for a plan, and verifies the whole."""
