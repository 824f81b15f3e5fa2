"""A model's weights, their low copies, and their encoding as integers."""
