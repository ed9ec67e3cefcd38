"""Users' own ONNX files: checked against their recipe, then wrapped to take PIXELS and give boxes."""
