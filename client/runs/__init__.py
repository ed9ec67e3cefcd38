"""A run sends what a source lists, puts the answers back in order, and gives them to a sink."""
