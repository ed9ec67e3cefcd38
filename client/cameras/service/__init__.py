"""Many cameras in worker processes, whose lines one parent writes and counts."""
