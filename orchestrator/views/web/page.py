"""Render the page as one HTML file, with its data and scripts embedded."""

import base64
import gzip
import json
import secrets
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

from pydantic_core import to_json

import lensloop
from lensloop.orchestrator.plotting.chart import PALETTE
from lensloop.orchestrator.views.model.parameters import Pair
from lensloop.orchestrator.views.model.run import RunViewModel
from lensloop.orchestrator.views.web.fragments import Fragment, Sections, templates


def build_frame(
    view: RunViewModel, index: int, pair: Pair, sections: Sections, rounds: Iterable[int]
) -> dict[str, Any]:
    """Describe the page at one setting of its controls, with each fragment given by its digest.

    Args:
        view: The run.
        index: The selected round.
        pair: The selected parameters.
        sections: The fragments for that round and pair.
        rounds: The rounds that the slider offers.
    """
    return {
        "round": index,
        "rounds": [*rounds],
        "pair": pair,
        "title": f"{view.title}: {view.state}",
        "revision": str(view.revision),
        "sections": {name: [fragment.digest for fragment in fragments] for name, fragments in sections.items()},
    }


def encode_frames(frames: list[dict[str, Any]], fragments: Iterable[Fragment]) -> bytes:
    """Encode `frames`, and `fragments` by digest, as the JSON that page.js reads."""
    entries = {item.digest: b'"%s":%s' % (item.digest.encode(), item.json) for item in fragments}
    return b'{"frames":%s,"fragments":{%s}}' % (to_json(frames), b",".join(entries.values()))


def render_page(
    view: RunViewModel, frames: Sequence[tuple[dict[str, Any], Sections]], report: Mapping[str, Any] | None = None
) -> str:
    """Render page.html.

    Args:
        view: The run.
        frames: The frames to embed, each with its fragments. The text of the first is readable without JavaScript.
        report: A report's `names`, corner plots, `analyses` and `texts`. Without it, the page polls its server.
    """
    config = view.reader.config
    return templates.get_template("page.html").render(
        view=view,
        config=config,
        settings_json=json.dumps(config.settings, indent=2, ensure_ascii=False),
        sections=frames[0][1],
        report=report,
        names=report["names"] if report else view.parameters.names,
        palette=PALETTE,
        nonce=secrets.token_urlsafe(16),
        first_frame=_compress_frames(frames[:1]),
        other_frames=_compress_frames(frames[1:]),
        version=lensloop.__version__,
    )


def _compress_frames(frames: Sequence[tuple[dict[str, Any], Sections]]) -> str:
    fragments = (fragment for _, sections in frames for fragment in chain(*sections.values()))
    content = encode_frames([frame for frame, _ in frames], fragments)
    return base64.b64encode(gzip.compress(content, 4, mtime=0)).decode()
