"""Torch itself: the target `native`, .pt2 files and TorchScript."""
