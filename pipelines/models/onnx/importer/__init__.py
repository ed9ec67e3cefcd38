"""Turns an ONNX file into a PyTorch program, for the compiled engine."""
