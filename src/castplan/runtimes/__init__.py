"""What runs a saved file, one file or folder a runtime."""
