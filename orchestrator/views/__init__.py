"""The terminal monitor, the live page, the report and the figures. They are read-only, and load neither JAX nor Ray.

`model` computes what every view shows, and `charts` describes each chart once, as data. `terminal`, `web` (SVG) and
`figures` (Matplotlib) render them. `monitor` and `report` are the entry points.
"""
