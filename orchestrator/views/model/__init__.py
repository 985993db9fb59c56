"""The data and text that all views share."""
