"""From scores and their intervals to passed, not settled or failed."""
