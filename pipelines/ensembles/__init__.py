"""What Triton reads: tensors, configs, warm-up files and versions."""
