"""What runs a saved file.

`table`, `worker` and `timing` are for castplan's own process. Every other file runs in the worker, where castplan
cannot be imported, and so uses relative imports. A runtime is one such file with a `Session` class, and a row
in `table`.
"""
