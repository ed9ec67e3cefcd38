"""From a file's bytes to its packets, with each cut and each damaged place marked."""
