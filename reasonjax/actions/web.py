"""Search Internet, through a SearXNG server that the user names. Results are never followed."""

import json
import urllib.parse
import urllib.request
from typing import Annotated

from reasonjax.actions.action import Action, ActionError, from_function
from reasonjax.actions.local import RESULTS
from reasonjax.errors import UserError

_MOST_BYTES = 2**22


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: object, **__: object) -> None:
        """A query goes to the server that the user named, and no other."""


def web_search(url: str, seconds: float) -> Action:
    server = urllib.parse.urlsplit(url)
    if server.scheme not in ("http", "https") or not server.hostname or server.username:
        raise UserError("--search-url must be http://HOST or https://HOST, with no login in it.")
    path = server.path.rstrip("/").removesuffix("/search") + "/search"

    def search(query: Annotated[str, "a few words"]) -> str:
        """Look something up. Raises: the server does not answer."""
        asked = urllib.parse.urlencode({"q": query, "format": "json"})
        address = server._replace(path=path, query="&".join(filter(None, [server.query, asked])))
        try:
            opener = urllib.request.build_opener(_NoRedirects)
            with opener.open(address.geturl(), timeout=seconds) as response:
                results = json.loads(response.read(_MOST_BYTES))["results"][:RESULTS]
            lines = [
                f"{r.get('title')} ({r.get('url')}): {r.get('content') or ''}" for r in results
            ]
        except OSError as error:
            raise ActionError(f"the search server failed: {error}.") from None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise ActionError("the search server did not answer in SearXNG's JSON.") from None
        return "\n".join(lines) or "No results."

    return from_function(search, name="Search Internet")
