"""Ways in and out: names, files and other libraries."""
