"""The OpenAI-style and Anthropic-style APIs, and its chat page. Needs the `serve` extra."""

from edgespec.errors import EdgespecError

try:
    from edgespec.server.app import create_app
    from edgespec.server.hosting import serve
except ModuleNotFoundError as error:
    if (error.name or "").partition(".")[0] not in (
        "markdown_it",
        "msgspec",
        "starlette",
        "uvicorn",
    ):
        raise
    raise EdgespecError(
        "the server needs the serve extra: in edgespec's checkout, pip install '.[serve]'"
    ) from error

__all__ = ["create_app", "serve"]
