"""`compare`: two finished runs on the same data, with no server."""
