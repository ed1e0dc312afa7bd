"""Tool calls and tool definitions, in the one form that chat templates take, however a record stored them."""

import ast
import warnings
from typing import Any

import numpy as np
import orjson

MAX_PYTHON_CHARACTERS = 2**20  # Python's parser takes a hundred times a text's memory


def structured(value: Any) -> Any:
    """The list or object in JSON text, or in Python's spelling of it, as pandas saves one. Else `value` itself."""
    if not isinstance(value, str) or (text := value.strip())[:1] not in ("[", "{", '"'):
        return value
    try:
        parsed = orjson.loads(text)
    except orjson.JSONDecodeError:
        parsed = from_python(text)
    if isinstance(parsed, str):  # it was encoded twice
        parsed = structured(parsed)
    return parsed if isinstance(parsed, dict | list) else value


def from_python(text: str) -> Any:
    if len(text) > MAX_PYTHON_CHARACTERS or "'" not in text:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return orjson.loads(orjson.dumps(ast.literal_eval(text)))  # which runs nothing
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return None


def as_list(value: Any) -> list[Any]:
    value = structured(value.tolist() if isinstance(value, np.ndarray) else value)
    return list(map(structured, value)) if isinstance(value, list) else [value]


def calls_in(value: Any) -> list[dict[str, Any]] | None:
    """Each as {"type": "function", "function": {"name", "arguments"}}, or None if `value` is something else.

    Arguments stay text only if they are not JSON.
    """
    calls = []
    for call in as_list(value):
        function = structured(call.get("function", call)) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            return None
        arguments = structured(function.get("arguments", function.get("parameters")))
        if not arguments or (isinstance(arguments, str) and arguments.strip() in ("", "null")):
            arguments = {}
        identified = {} if call.get("id") is None else {"id": call["id"]}
        calls.append(identified | {"type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return calls


def definitions(value: Any) -> tuple[list[dict[str, Any]], bool]:
    """The tools that `value` defines, and whether it holds nothing else."""
    given = [] if isinstance(value, str) and value.strip() in ("null", "None") else list(filter(None, as_list(value)))
    tools = [with_schema(tool) for tool in given if isinstance(tool, dict)]
    return tools, len(tools) == len(given)


def with_schema(tool: dict[str, Any]) -> dict[str, Any]:
    """Tables often hold the part that varies as JSON text."""
    if isinstance(function := structured(tool.get("function")), dict):
        return tool | {"function": with_schema(function)}
    return tool | {"parameters": structured(tool["parameters"])} if "parameters" in tool else tool


def function_of(tool: dict[str, Any]) -> dict[str, Any]:
    return tool["function"] if isinstance(tool.get("function"), dict) else tool


def are_written_in(tools: list[dict[str, Any]], system_prompt: str) -> bool:
    """Hermes's records have the definitions in the system prompt too, where the template would put them again."""
    if "parameters" not in system_prompt:
        return False
    quoted = set(system_prompt.replace("'", '"').split('"'))
    return all(str(function_of(tool).get("name")) in quoted for tool in tools)
