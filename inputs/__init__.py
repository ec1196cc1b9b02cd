"""From the names on a command line to validated samples."""
