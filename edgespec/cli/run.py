"""edgespec run"""

from typing import Annotated

from typer import Argument

from edgespec.cli import options
from edgespec.cli.inputs import read_prompt, read_schema
from edgespec.cli.terminal import open_model, show_answer
from edgespec.errors import UsageError
from edgespec.loading import Loading
from edgespec.runtime.settings import Keywords, Settings


def run(
    source: options.Source,
    prompt: Annotated[str | None, Argument(help="It follows any text that is piped in.")] = None,
    system: options.System = None,
    draft: options.Draft = None,
    backend: options.Backend = "auto",
    provider: options.Provider = None,
    draft_provider: options.DraftProvider = None,
    threads: options.Threads = None,
    context: options.Context = None,
    kv: options.Kv = None,
    raw: options.Raw = False,
    max_tokens: options.AnswerLimit = None,
    stop: options.Stop = None,
    temperature: options.Temperature = 0.0,
    top_k: options.TopK = 0,
    top_p: options.TopP = 1.0,
    min_p: options.MinP = 0.0,
    repetition_penalty: options.RepetitionPenalty = 1.0,
    seed: options.Seed = None,
    speculate: options.Speculate = "auto",
    early_exit: options.EarlyExit = None,
    json_schema: options.JsonSchema = None,
) -> None:
    """Stream an answer to stdout, and its speed to stderr."""
    keywords = Keywords(
        raw=raw,
        max_tokens=max_tokens,
        stop=stop or (),
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        speculate=speculate,
        early_exit=early_exit,
        json_schema=read_schema(json_schema),
    )
    Settings(**keywords)  # a bad flag should not wait for an export
    if raw and system is not None:
        raise UsageError("--system needs the chat template, so it cannot go with --raw")
    text = read_prompt(prompt)
    messages = [{"role": "system", "content": system or ""}, {"role": "user", "content": text}]
    loading = Loading(source, draft, backend, provider, threads, context, kv, draft_provider)
    with open_model(loading) as model:
        show_answer(model, model.stream(text if system is None else messages, **keywords))
