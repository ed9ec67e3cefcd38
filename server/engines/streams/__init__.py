"""Cameras' packets in the compiled engine's process: a lasting decoder for each, and batches across all of them."""
