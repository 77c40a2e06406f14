"""Bundles the assets in web/ into one HTML document.

The HTTP API process imports this module, so it must not import PyTorch.
"""

import base64
import hashlib
import html
import json
import re
from importlib import resources
from typing import Any

_WEB_DIRECTORY = resources.files("gestures.viewer") / "web"
_IMPORT_PATTERN = re.compile(r'^import \{[^}]*\} from "\./(.+)";\n', re.MULTILINE)


def build_html(name: str, title: str, data: dict[str, Any], allow_requests: bool = False) -> str:
    """Build an HTML document from web/`name`.html and web/`name`.mjs, with `data` as JSON."""
    script = _bundle_module(f"{name}.mjs", set())
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # The policy allows only the bundled script. With `allow_requests`, which the playground needs,
    # that script may connect to the page's own origin.
    connect_source = "self" if allow_requests else "none"
    policy = (
        f"default-src 'none'; script-src 'sha256-{digest}' blob:; style-src 'unsafe-inline'; "
        f"media-src blob:; img-src data:; connect-src '{connect_source}'"
    )
    # Escape "<", so that no string in `data` can close the script element.
    escaped_json = json.dumps(data).replace("<", r"\u003c")
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{html.escape(title)}</title>
<style>{_read_asset("style.css")}</style>
{_read_asset(f"{name}.html").replace("<!-- player -->", _read_asset("player.html"))}
<script id="data" type="application/json">{escaped_json}</script>
<script type="module">{script}</script>
</html>
"""


def _read_asset(name: str) -> str:
    return (_WEB_DIRECTORY / name).read_text("utf-8")


def _bundle_module(name: str, included: set[str]) -> str:
    """Return the source of module `name` with its imports inlined recursively.

    All modules end up in one scope, so their top-level names must be unique.
    """
    if name in included:
        return ""
    included.add(name)
    return _IMPORT_PATTERN.sub(lambda match: _bundle_module(match[1], included), _read_asset(name))
