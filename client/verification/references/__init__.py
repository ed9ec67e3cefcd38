"""The original models that a served one is compared with."""
