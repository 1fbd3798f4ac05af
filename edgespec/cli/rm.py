"""edgespec rm"""

from typing import Annotated

from typer import Argument

from edgespec.report.render.wording import printable, size


def rm(
    model: Annotated[str, Argument(metavar="MODEL", help="As list shows it, or as run takes it.")],
) -> None:
    """Remove what edgespec downloaded and exported for a model. Your own files stay."""
    from edgespec.names.removal import remove

    removal = remove(model)
    for line in (f"Freed {size(removal.freed)} that was cached for {model}", *removal.left):
        print(printable(line))
