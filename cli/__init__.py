"""The `dalidet` command: parses, calls, prints. Results go to stdout and progress to stderr."""
