"""The one request that every protocol is read into, and the fields that all of them share."""

from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta

from edgespec.errors import UsageError
from edgespec.runtime.model import Model
from edgespec.runtime.settings import BAN
from edgespec.server.bodies import Body, checked, field, refuse_unless_neutral

MAX_CHOICES = 16

_Stop = Annotated[str, Meta(max_length=1000)]
_Stops = _Stop | Annotated[list[_Stop], Meta(max_length=16)]

# Passed to the model, which checks their types and ranges. Of its spellings, the last counts.
_KEYWORDS = {
    **{name: (name,) for name in ("temperature", "top_p", "top_k", "min_p", "seed")},
    **{name: (name,) for name in ("presence_penalty", "frequency_penalty")},
    **{name: (name,) for name in ("speculate", "early_exit", "near_ties")},
    "max_tokens": ("n_predict", "max_tokens", "max_completion_tokens", "max_output_tokens"),
    "repetition_penalty": ("repeat_penalty", "repetition_penalty"),
    "json_schema": ("guided_json", "json_schema"),
    "grammar": ("guided_grammar", "grammar"),
}
_OF_CHATS = {
    "thinking": ("think", "enable_thinking"),
    "thinking_budget": (
        *("reasoning_budget", "reasoning_budget_tokens", "thinking_token_budget"),
        *("thinking_budget_tokens", "thinking_budget"),
    ),
    "continue_final_message": ("continue_final_message",),
}
_WITHOUT_LIMIT = {"max_tokens": None, "thinking_budget": None, "seed": None, "top_k": 0}  # for -1
# Other servers' fields. Ignoring one would change the answer, so only its neutral value is taken.
_UNSUPPORTED = {
    **dict.fromkeys(("best_of", "typical_p", "typ_p", "tfs_z", "length_penalty"), 1),
    **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"), 0),
    **dict.fromkeys(("min_tokens", "n_probs", "n_indent", "top_a"), 0),
    **dict.fromkeys(("top_n_sigma", "repeat_last_n", "adaptive_target"), -1),
    **dict.fromkeys(("echo", "ignore_eos", "use_beam_search", "include_stop_str_in_output"), False),
    **dict.fromkeys(("grammar_lazy", "background"), False),
    **dict.fromkeys(("functions", "stop_token_ids", "bad_words", "lora", "mcp_servers"), []),  # noqa: RUF024
    **dict.fromkeys(("guided_regex", "guided_choice", "structured_outputs", "allowed_token_ids")),
    **dict.fromkeys(("chat_template", "documents", "samplers", "truncate_prompt_tokens")),
    **dict.fromkeys(("audio", "web_search_options", "conversation", "container")),
    "skip_special_tokens": True,
    "suffix": "",
    "modalities": ["text"],
}


@dataclass(frozen=True)
class Job:
    prompt: Any
    keywords: dict[str, Any]  # of Model.astream
    stream: bool
    choices: int = 1
    parallel_tool_calls: bool = True

    def keywords_of(self, choice: int) -> dict[str, Any]:
        if choice and type(seed := self.keywords.get("seed")) is int:
            return self.keywords | {"seed": (seed + choice) % 2**64}
        return self.keywords


def sampling_keywords(body: Body, model: Model, max_tokens: int | None = None) -> dict[str, Any]:
    refuse_unless_neutral(body, _UNSUPPORTED)
    stops = [field(body, name, _Stops, []) for name in ("stop", "stop_sequences")]
    keywords: dict[str, Any] = {"max_tokens": max_tokens, "temperature": 1.0}
    keywords |= model.codec.sampling | _given(body, _KEYWORDS)
    keywords["stop"] = [
        s for each in stops for s in ([each] if isinstance(each, str) else each) if s
    ]
    keywords["grammar"] = keywords.get("grammar") or None
    keywords["logit_bias"] = _logit_bias(body.get("logit_bias"))
    if (schema := schema_of(body.get("response_format"), "response_format")) is not None:
        keywords["json_schema"] = schema
    return keywords


def thinking_keywords(body: Body) -> dict[str, Any]:
    arguments, keywords = dict(field(body, "chat_template_kwargs", dict, {})), dict[str, Any]()
    reasoning = field(body, "reasoning", dict, {})
    effort = field(body, "reasoning_effort", str, field(reasoning, "effort", str))
    if effort is not None:
        keywords["thinking"] = effort not in ("none", "minimal")
        arguments.setdefault("reasoning_effort", effort if keywords["thinking"] else "low")
    if verbosity := field(body, "verbosity", str):
        arguments.setdefault("verbosity", verbosity)
    keywords |= _given(reasoning, {"thinking": ("enabled",), "thinking_budget": ("max_tokens",)})
    match body.get("thinking"):
        case None:
            pass
        case bool(thinking):
            keywords["thinking"] = thinking
        case {"type": "enabled" | "adaptive" | "disabled" as kind} as thinking:
            keywords["thinking"] = kind != "disabled"
            keywords["thinking_budget"] = thinking.get("budget_tokens")
        case _:
            raise UsageError("thinking must have the type enabled, adaptive or disabled")
    keywords |= _given(arguments, {"thinking": ("enable_thinking",)}) | _given(body, _OF_CHATS)
    if body.get("add_generation_prompt") is False and not keywords.get("continue_final_message"):
        raise UsageError("add_generation_prompt can be false only with continue_final_message")
    return keywords | {"template_arguments": arguments or None}


def for_agents(keywords: dict[str, Any], model: Model) -> dict[str, Any]:
    """After a thought, some models often write JSON of their own in place of a call."""
    chat, chosen = model.codec.chat, (keywords.get(n) for n in ("thinking", "thinking_budget"))
    if not (keywords.get("tools") and chat and chat.thinks_badly_with_tools):
        return keywords
    if any(choice is not None for choice in chosen):
        return keywords
    arguments = (keywords["template_arguments"] or {}) | {"enable_thinking": False}
    return keywords | {"template_arguments": arguments}


def tool_keywords(functions: list[Body], choice: object, allowed: object = None) -> dict[str, Any]:
    """`choice` is auto, none, required, or a dictionary with a name. `allowed` are names."""
    names = [checked("a tool's name", function.get("name"), str) for function in functions]
    for function in functions:
        field(function, "parameters", dict)
    if allowed is not None:
        chosen = set(checked("allowed_tools", allowed, list[str]))
        for name in chosen.difference(names):
            raise UsageError(f"tool_choice allows {name!r:.80}, which is not among the tools")
        functions = [function for function in functions if function["name"] in chosen]
    plain = [{key: value for key, value in f.items() if value is not None} for f in functions]
    tools = [{"type": "function", "function": function} for function in plain]
    match choice:
        case None | "auto":
            return {"tools": tools or None}
        case "none":
            return {}
        case "required" if tools:
            return {"tools": tools, "tool_choice": "required"}
        case dict() if (name := choice.get("name")) in names:
            if name not in ("auto", "required"):
                return {"tools": tools, "tool_choice": name}
            return tool_keywords(functions, "required", [name])
    raise UsageError('tool_choice must be "auto", "none", or with tools "required" or one of them')


def schema_of(form: object, name: str) -> Body | None:
    match form:
        case None | {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
        case {"type": "json_schema" | "json_object", "schema": dict(schema)}:
            return schema
        case {"type": "json_object", **rest} if rest.get("schema") is None:
            return {"type": "object"}
    raise UsageError(
        f'{name} must have the type "text", "json_object", or "json_schema" together with a schema'
    )


def chat_role(message: Body) -> str:
    role = "system" if message.get("role") == "developer" else message.get("role")
    if role not in ("system", "user", "assistant", "tool"):
        raise UsageError("a message's role must be system, developer, user, assistant or tool")
    return str(role)


def _given(body: Body, spellings: dict[str, tuple[str, ...]]) -> dict[str, Any]:
    found = ((name, body.get(each)) for name in spellings for each in spellings[name])
    return {
        name: _WITHOUT_LIMIT.get(name, value) if value == -1 else value
        for name, value in found
        if value is not None
    }


def _logit_bias(given: object) -> dict[Any, Any] | None:
    """llama.cpp also takes pairs, and false for a ban."""
    if isinstance(given, list):
        given = dict(checked("logit_bias", given, list[tuple[int, Any]]))
    biases = checked("logit_bias", given, dict | None) or {}
    return {token: -BAN if bias is False else bias for token, bias in biases.items()} or None
