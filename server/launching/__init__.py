"""From flags to a command that starts Triton."""
