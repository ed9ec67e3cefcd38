"""Runs Triton, reads its log, and starts it again after a fault."""
