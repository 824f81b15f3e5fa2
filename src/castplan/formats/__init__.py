"""One module a format: each writes a file and reloads it with the format's own runtime."""
