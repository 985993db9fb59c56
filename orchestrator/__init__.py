"""Config, commands, the loop, Ray, and the views of a run."""
