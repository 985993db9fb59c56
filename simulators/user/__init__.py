"""Users' own simulators: Python functions and commands."""
