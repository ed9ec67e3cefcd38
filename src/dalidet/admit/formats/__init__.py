"""What admission must know of each image format."""
