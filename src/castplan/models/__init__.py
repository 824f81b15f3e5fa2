"""Working with the user's own Python model, without changing it."""
