"""An HTTP front for a dalidet server: a file in, JSON out."""
