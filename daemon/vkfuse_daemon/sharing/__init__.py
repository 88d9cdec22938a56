"""Arrays that pass between clients: by name, from disk, or by ticket."""
