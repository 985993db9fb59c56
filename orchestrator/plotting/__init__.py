"""Charts as data, density contours and Matplotlib rendering. Nothing here reads a store."""
