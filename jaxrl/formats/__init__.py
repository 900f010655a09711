"""Reading and writing users' files: maps, tables of transitions and recorded trials."""
