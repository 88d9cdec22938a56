"""Arrays that reach other processes: by name, by ticket or by value."""
