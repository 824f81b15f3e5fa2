"""The TorchScript frontend. Nothing else depends on it but `capture/model.py`."""
