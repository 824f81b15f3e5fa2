"""Torch's ops in castplan's terms: their kinds, their work, their casts and their emulation."""
