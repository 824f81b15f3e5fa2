"""The ways to run a heavy op, one file a kernel."""
