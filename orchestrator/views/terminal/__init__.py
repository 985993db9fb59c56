"""The monitor as a full-screen display, and as log lines."""
