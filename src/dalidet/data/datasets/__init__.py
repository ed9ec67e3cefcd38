"""Annotated data sets, and packing them into shards."""
