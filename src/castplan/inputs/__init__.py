"""What a model is called with: samples, streams, their containers, and the sizes that are allowed."""
