"""The arguments and flags that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

_LOADING, _SAMPLING = "Loading", "Sampling"

Source = Annotated[
    str,
    Argument(
        metavar="MODEL", help="A bundle, a Hugging Face id, a checkpoint folder or a GGUF file."
    ),
]
Draft = Annotated[
    str | None,
    Option(metavar="MODEL", help="A small model with the same tokens.", rich_help_panel=_LOADING),
]
Backend = Annotated[str, Option(help="auto, native, onnx or gguf.", rich_help_panel=_LOADING)]
Provider = Annotated[
    str | None, Option(help="An ONNX Runtime provider, such as cuda.", rich_help_panel=_LOADING)
]
DraftProvider = Annotated[
    str | None, Option(help="By default, the target's provider.", rich_help_panel=_LOADING)
]
Threads = Annotated[
    int | None, Option(help="By default, one a performance core.", rich_help_panel=_LOADING)
]
Context = Annotated[
    int | None, Option(help="The most tokens in prompt and answer.", rich_help_panel=_LOADING)
]
Kv = Annotated[
    str | None,
    Option(help="The cache: auto, f16, int8, int4 or zipcache.", rich_help_panel=_LOADING),
]

Raw = Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")]
MaxTokens = Annotated[int, Option(help="The most tokens in an answer.")]
AnswerLimit = Annotated[
    int | None, Option("--max-tokens", help="Cut the answer after this many. By default, never.")
]
System = Annotated[str | None, Option(help="A system message to begin with.")]
Stop = Annotated[list[str] | None, Option(help="End the answer before this text. Repeatable.")]
Speculate = Annotated[str, Option(help="auto, off, or any of draft,suffix,recycle,self.")]
EarlyExit = Annotated[
    str | None,
    Option(metavar="METHOD", help="Lossy: skipdecode or lora-drop, as in skipdecode:speedup=1.3."),
]
JsonSchema = Annotated[
    str | None, Option(metavar="SCHEMA", help="A JSON schema, or its file, for the answer.")
]
Temperature = Annotated[float, Option(help="0 is greedy.", rich_help_panel=_SAMPLING)]
TopK = Annotated[int, Option(help="0 keeps all tokens.", rich_help_panel=_SAMPLING)]
TopP = Annotated[float, Option(help="1 keeps all tokens.", rich_help_panel=_SAMPLING)]
MinP = Annotated[float, Option(help="0 keeps all tokens.", rich_help_panel=_SAMPLING)]
RepetitionPenalty = Annotated[float, Option(help="1 is none.", rich_help_panel=_SAMPLING)]
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.", rich_help_panel=_SAMPLING)]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]

Prompts = Annotated[
    Path | None, Option(metavar="FILE", help="JSON Lines or text. By default, a built-in set.")
]
Limit = Annotated[int | None, Option(metavar="N", help="Use an even sample of N prompts.")]
JsonFile = Annotated[
    Path | None, Option("--json", metavar="FILE", help="Write the report as JSON.")
]
HtmlFile = Annotated[
    Path | None, Option("--html", metavar="FILE", help="Write the report as one page.")
]
EarlyExits = Annotated[
    list[str] | None,
    Option(
        metavar="METHOD",
        help="A setting to compare on every prompt (repeatable), all, or off. "
        "By default, the usual settings on four prompts.",
    ),
]
Smaller = Annotated[
    str | None,
    Option(
        metavar="MODEL", help="A smaller model to show beside early exit. By default, the draft."
    ),
]
