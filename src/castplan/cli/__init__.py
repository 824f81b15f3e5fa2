"""The castplan command."""
