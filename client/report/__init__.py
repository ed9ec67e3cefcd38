"""What people read: result files, sentences, pictures, and pages with nothing to fetch."""
