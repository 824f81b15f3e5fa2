"""A transformers model that generates, as entries that take and return its key-value cache."""
