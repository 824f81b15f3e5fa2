"""The TorchScript frontend. Nothing else depends on it but `frontends/capture.py`."""
