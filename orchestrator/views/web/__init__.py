"""One HTML page, which the server updates live and the report saves."""
