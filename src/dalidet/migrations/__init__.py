"""All that knows of an earlier release: it brings what users stored into today's form."""
