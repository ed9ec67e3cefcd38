"""Python-based Triton backends, for machines without NVIDIA's container. They run inside Triton's stub."""
