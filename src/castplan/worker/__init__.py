"""The child process in which files are loaded.

Only `process` is for castplan's own side. The other files and the backends' sessions run where castplan cannot be
imported, so their imports are relative.
"""
