"""The config: its schema, its parser, its resolved form, its record in a store, and compatibility between two."""
