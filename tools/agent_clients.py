"""Gives a task that needs two tools to a server, through each agent framework at its defaults.

python tools/agent_clients.py http://127.0.0.1:8000 [CLIENT...]
"""

import asyncio
import inspect
import json
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

TASK = "What is the temperature in Oslo, and what time is it in Tokyo?"
MOST_STEPS = 6
called = []


def get_temperature(city: str) -> str:
    """Get the current temperature in a city."""
    called.append(("get_temperature", city))
    return f"It is {17 if 'Oslo' in city else 25} degrees in {city}."


def get_time(city: str) -> str:
    """Get the current time in a city."""
    called.append(("get_time", city))
    return f"It is {'9:41' if 'Tokyo' in city else '1:41'} in {city}."


TOOLS = {tool.__name__: tool for tool in (get_temperature, get_time)}


def definitions(schema_key="parameters"):
    for name, tool in TOOLS.items():
        names = list(inspect.signature(tool).parameters)
        properties = {each: {"type": "string"} for each in names}
        schema = {"type": "object", "properties": properties, "required": names}
        yield {"name": name, "description": tool.__doc__, schema_key: schema}


def openai_chat(stream):
    import openai

    api, messages = openai.OpenAI().chat.completions, [{"role": "user", "content": TASK}]
    tools = [{"type": "function", "function": each} for each in definitions()]
    for _ in range(MOST_STEPS):
        if stream:
            with api.stream(model="any", messages=messages, tools=tools) as events:
                message = events.get_final_completion().choices[0].message
        else:
            message = api.create(model="any", messages=messages, tools=tools).choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            result = TOOLS[call.function.name](**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def openai_responses(stream):
    import openai

    api, items = openai.OpenAI().responses, [{"role": "user", "content": TASK}]
    tools = [{"type": "function", **each} for each in definitions()]
    for _ in range(MOST_STEPS):
        if stream:
            with api.stream(model="any", input=items, tools=tools) as events:
                response = events.get_final_response()
        else:
            response = api.create(model="any", input=items, tools=tools)
        if not (calls := [item for item in response.output if item.type == "function_call"]):
            return response.output_text
        items += response.output
        for call in calls:
            result = TOOLS[call.name](**json.loads(call.arguments))
            items.append(
                {"type": "function_call_output", "call_id": call.call_id, "output": result}
            )


def anthropic_messages(stream):
    import anthropic

    api, messages = anthropic.Anthropic().messages, [{"role": "user", "content": TASK}]
    asked = {"model": "any", "max_tokens": 1024, "tools": list(definitions("input_schema"))}
    for _ in range(MOST_STEPS):
        if stream:
            with api.stream(messages=messages, **asked) as events:
                message = events.get_final_message()
        else:
            message = api.create(messages=messages, **asked)
        if message.stop_reason != "tool_use":
            return message.content[0].text
        results = [
            {"type": "tool_result", "tool_use_id": use.id, "content": TOOLS[use.name](**use.input)}
            for use in message.content
            if use.type == "tool_use"
        ]
        messages.append({"role": "assistant", "content": message.content})
        messages.append({"role": "user", "content": results})


async def pydantic_ai(stream):
    from pydantic_ai import Agent

    async def read(_, events):
        async for _ in events:
            pass

    agent = Agent("openai:any", tools=list(TOOLS.values()))
    return (await agent.run(TASK, event_stream_handler=read if stream else None)).output


async def openai_agents(stream):
    from agents import Agent, Runner, function_tool, set_tracing_disabled

    set_tracing_disabled(True)  # or it uploads each run
    agent = Agent(name="helper", tools=list(map(function_tool, TOOLS.values())))
    if not stream:
        return (await Runner.run(agent, TASK)).final_output
    run = Runner.run_streamed(agent, TASK)
    async for _ in run.stream_events():
        pass
    return run.final_output


def langchain(stream):
    from langchain.agents import create_agent

    agent, asked = create_agent("openai:any", list(TOOLS.values())), {"messages": [("user", TASK)]}
    if not stream:
        return agent.invoke(asked)["messages"][-1].text
    steps = agent.stream(asked, stream_mode=["messages", "values"])
    return [state for mode, state in steps if mode == "values"][-1]["messages"][-1].text


CLIENTS = {
    client.__name__: client
    for client in (
        *(openai_chat, openai_responses, anthropic_messages),
        *(pydantic_ai, openai_agents, langchain),
    )
}


def attempt(url, client, stream):
    """The final answer, and the calls that led to it."""
    settings = {"OPENAI_BASE_URL": f"{url}/v1", "ANTHROPIC_BASE_URL": url}
    settings |= {"OPENAI_API_KEY": "unused", "ANTHROPIC_API_KEY": "unused"}
    called.clear()
    with patch.dict(os.environ, settings):
        answer = CLIENTS[client](stream)
        return asyncio.run(answer) if inspect.iscoroutine(answer) else answer, list(called)


def main(url, *clients):
    for client in clients or CLIENTS:
        for stream in (False, True):
            started = time.monotonic()
            with ProcessPoolExecutor(1) as fresh:  # some clients keep to their first event loop
                answer, calls = fresh.submit(attempt, url, client, stream).result()
            is_right = all(fact in (answer or "") for fact in ("17", "9:41"))
            outcome = f"{'done' if is_right else 'FAILED'} in {time.monotonic() - started:.0f} s"
            print(
                client, "streamed" if stream else "whole", outcome, calls, repr(answer), flush=True
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
