"""The torch.export frontend."""
