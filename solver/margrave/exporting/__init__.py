"""Export of a model as a float64 ONNX graph of standard operators."""
