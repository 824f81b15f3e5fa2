"""`convert`, `save` and `check`, each from top to bottom."""
