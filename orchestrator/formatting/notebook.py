"""HTML for notebooks. Users' text is escaped."""

import html
from collections.abc import Mapping
from typing import Any

from lensloop.learners.posterior.stored import format_html_table
from lensloop.orchestrator.formatting.status_text import format_status_lines


def format_run_html(location: str, status: Mapping[str, Any]) -> str:
    """Format the store at `location` from `status`, the object that `lensloop status --json` prints."""
    headline, *details = map(html.escape, format_status_lines({**status, "posterior": {}}))
    table = format_html_table(status["posterior"]) if status["posterior"] else ""
    details_html = f'<pre style="white-space: pre-wrap">{"\n".join(details)}</pre>'
    return f"<div><p><b>{html.escape(location)}</b>: {headline}</p>{table}{details_html}</div>"
