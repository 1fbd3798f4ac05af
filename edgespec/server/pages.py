"""The chat page's files, and its Markdown."""

from pathlib import Path
from typing import Annotated

from markdown_it import MarkdownIt
from msgspec import Meta
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from edgespec.server.bodies import Body, checked

MAX_MARKDOWN_CHARACTERS = 1 << 18
FILES = {
    "/": ("index.html", "text/html"),
    "/chat.css": ("chat.css", "text/css"),
    **{
        f"/{name}.js": (f"{name}.js", "text/javascript") for name in ("chat", "api", "turn", "kept")
    },
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'; "
    "base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}
# This preset shows HTML as text, and makes no link that could run script.
# An image would be fetched from wherever the model says.
_MARKDOWN = MarkdownIt("js-default", {"breaks": True}).disable("image")


def routes() -> list[Route]:
    return [_route(path, *file) for path, file in FILES.items()]


def markdown(body: Body) -> Body:
    text = checked(
        "text", body.get("text"), Annotated[str, Meta(max_length=MAX_MARKDOWN_CHARACTERS)]
    )
    return {"html": _MARKDOWN.render(text)}


def _route(path: str, name: str, media_type: str) -> Route:
    content = (Path(__file__).parent / "page" / name).read_bytes()

    async def endpoint(_: Request) -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    return Route(path, endpoint)
