"""The dtypes that custom kernels accept: enforced on every call, and visible to the frontends."""
