"""edgespec run"""

from typing import Annotated

from typer import Argument

from edgespec.cli.flags import System
from edgespec.cli.inputs import read_prompt, with_files_read
from edgespec.cli.terminal import open_model, show_answer
from edgespec.errors import UsageError
from edgespec.loading import Loading
from edgespec.runtime.settings import Settings


def run(
    loading: Loading,
    settings: Settings,
    prompt: Annotated[str | None, Argument(help="It follows any text that is piped in.")] = None,
    system: System = None,
) -> None:
    """Stream an answer to stdout, and its speed to stderr."""
    keywords = with_files_read(settings)
    if settings.raw and system is not None:
        raise UsageError("--system needs the chat template, so it cannot go with --raw")
    text = read_prompt(prompt)
    messages = [{"role": "system", "content": system or ""}, {"role": "user", "content": text}]
    with open_model(loading) as model:
        show_answer(model, model.stream(text if system is None else messages, **keywords))
