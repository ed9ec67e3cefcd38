"""What the client, the pipelines and the server all know of a build."""
