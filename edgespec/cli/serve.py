"""edgespec serve"""

import os
from typing import Annotated

from typer import Option

from edgespec.cli.terminal import open_model, say
from edgespec.loading import Loading


def serve(
    loading: Loading,
    host: Annotated[str, Option(help="0.0.0.0 lets other devices in.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free port.")] = 8000,
    api_key: Annotated[
        str | None, Option(metavar="KEY", envvar="EDGESPEC_API_KEY", help="Clients must send it.")
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A name that clients may call this machine by. Repeatable."),
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        Option(metavar="URL", help="A site whose pages may call the server. Repeatable."),
    ] = None,
) -> None:
    """Serve OpenAI's and Anthropic's APIs, and a chat page."""
    from edgespec import server
    from edgespec.server.guard import check_key, checked_origins

    # An empty variable would count as none, and so open a server that was meant to be locked.
    check_key(os.environ.get("EDGESPEC_API_KEY") if api_key is None else api_key)
    origins = checked_origins(allow_origin or (), has_key=api_key is not None)

    def announce(url: str) -> None:
        say(f"Chat at {url} and call the API at {url.partition('/#')[0]}/v1; Ctrl-C stops")

    with open_model(loading) as model:
        server.serve(
            model,
            host,
            port,
            api_key,
            allowed_hosts=allow_host or (),
            allowed_origins=origins,
            on_ready=announce,
        )
