"""An ONNX file as the model. It is planned and rewritten on its own graph, with no trip through torch."""
