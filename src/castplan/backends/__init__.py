"""One folder for each runtime. Its `file` writes a file, `folder` a model that generates, and `session` runs them."""
