"""`replay` and `merge`: labelled samples as the source of a run, and its scores as the result."""
