"""How far one run's outputs are from FP32's."""
