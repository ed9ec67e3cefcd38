"""An exported PyTorch program as the compiled engine runs it. A build tries its program with the same code."""
