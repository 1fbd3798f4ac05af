"""edgespec serve"""

import sys
from typing import Annotated

from typer import Option

from edgespec.cli import options
from edgespec.cli.terminal import open_model
from edgespec.loading import Loading


def serve(
    source: options.Source,
    host: Annotated[str, Option(help="0.0.0.0 lets other devices in.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free port.")] = 8000,
    api_key: Annotated[
        str | None, Option(metavar="KEY", envvar="EDGESPEC_API_KEY", help="Clients must send it.")
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A name that clients may call this machine by. Repeatable."),
    ] = None,
    draft: options.Draft = None,
    backend: options.Backend = "auto",
    provider: options.Provider = None,
    draft_provider: options.DraftProvider = None,
    threads: options.Threads = None,
    context: options.Context = None,
    kv: options.Kv = None,
) -> None:
    """Serve an OpenAI-style API and a chat page."""
    from edgespec import server

    def announce(url: str) -> None:
        print(f"Chat at {url} and call the API at {url}/v1; Ctrl-C stops", file=sys.stderr)

    loading = Loading(source, draft, backend, provider, threads, context, kv, draft_provider)
    with open_model(loading) as model:
        server.serve(model, host, port, api_key, allowed_hosts=allow_host or (), on_ready=announce)
