"""What a build changes in the ONNX engine's model."""
