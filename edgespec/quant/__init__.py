"""Array mathematics for low-precision weights. No files."""
