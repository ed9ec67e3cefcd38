"""WebDataset shards: their tar files, samples and labels."""
