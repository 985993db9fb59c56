"""Text, numbers, labels and status lines for output."""
