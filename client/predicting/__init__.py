"""`predict`: images, shards and videos as the source of a run, and lines of JSON as its sink."""
