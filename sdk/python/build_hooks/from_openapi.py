"""Translates the OpenAPI document into a `TypedDict` for each object and a method for each operation."""

import keyword
import re
from graphlib import TopologicalSorter
from typing import Any

Schema = dict[str, Any]

SCALARS = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
LINES = "application/x-ndjson"
COMMAND_FIELDS = ["encoding", "input", "max_output", "open_input"]
# The optional fields that a handle fills in by itself, so that they are no part of its `**options`.
SET_BY_HANDLES = {
    "ForkSandbox": ["count", "from"],
    "RunCommand": COMMAND_FIELDS,
    "StartProcess": COMMAND_FIELDS,
    "StreamCommand": COMMAND_FIELDS,
}
TYPES_HEAD = '''"""The objects of the HTTP API. The build makes this file from the OpenAPI document."""

from datetime import timedelta
from typing import Any, Literal, NotRequired, TypeAlias, TypedDict, final

Duration: TypeAlias = str | float | timedelta
"""Text such as `10m`, or a number of seconds."""
'''
OPERATIONS_HEAD = '''"""The operations of the HTTP API. The build makes this file from the OpenAPI document."""

from __future__ import annotations

from collections.abc import AsyncIterable, AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import Any, Literal, Unpack, cast

from .._wire import Operation
from ..types import *
from .connection import AsyncCaller


class AsyncOperations(AsyncCaller):'''


def pascal(name: str) -> str:
    return name.title().replace("_", "")


def alternatives(schema: Schema) -> list[Schema]:
    return list(schema.get("oneOf") or schema.get("anyOf") or [])


def is_span(schema: Schema) -> bool:
    return any(it.get("$ref", "").endswith("/Span") for it in [schema, *alternatives(schema)])


class Translator:
    def __init__(self, schemas: dict[str, Schema]) -> None:
        self.schemas = schemas
        self.definitions: dict[str, str] = {}
        meanings = {name: self.type_of(schema, name) for name, schema in schemas.items()}
        self.aliases = {name: meaning for name, meaning in meanings.items() if meaning != name}

    def source(self) -> str:
        """The aliases come last, and each after those that it is made of."""
        needs = {name: set(re.findall(r"\w+", it)) & self.aliases.keys() for name, it in self.aliases.items()}
        aliases = [
            f"{name}: TypeAlias = {self.aliases[name]}\n{self.schemas[name].get('description', '')!r}"
            for name in TopologicalSorter(needs).static_order()
        ]
        return "\n\n\n".join([TYPES_HEAD, *self.definitions.values(), *aliases]) + "\n"

    def type_of(self, schema: Schema, name: str) -> str:
        """An object that has no name of its own is defined as `name`."""
        if variants := alternatives(schema):
            return " | ".join(dict.fromkeys(self.variant(schema, it, name) for it in variants))
        if "$ref" in schema:
            return str(schema["$ref"].rpartition("/")[2])
        if values := schema.get("enum") or [schema[key] for key in ["const"] if key in schema]:
            return f"Literal[{', '.join(map(repr, values))}]"
        match schema.get("type"):
            case list(kinds):
                return " | ".join(self.type_of(schema | {"type": kind}, name) for kind in kinds)
            case "array":
                return f"list[{self.type_of(schema['items'], name + 'Item')}]"
            case "object" if "properties" in schema:
                fields = schema["properties"].items()
                types = {field: self.type_of(it, name + pascal(field)) for field, it in fields}
                return self.define(name, schema, types)
            case "object":
                values = schema.get("additionalProperties") or {}
                return f"dict[str, {self.type_of(values, name + 'Value')}]"
            case kind:
                return SCALARS.get(str(kind), "Any")

    def variant(self, union: Schema, variant: Schema, name: str) -> str:
        """One that is an object has the fields of its union too."""
        if "properties" not in variant:
            return self.type_of(variant, name)
        parts = [union, variant]
        fields = {field: it for part in parts for field, it in part.get("properties", {}).items()}
        required = [field for part in parts for field in part.get("required", [])]
        tag = next((it["const"] for it in fields.values() if "const" in it), required[0])
        merged = {"type": "object", "properties": fields, "required": required}
        return self.type_of(merged | {"description": variant.get("description", "")}, f"{name}_{pascal(tag)}")

    def define(self, name: str, schema: Schema, types: dict[str, str]) -> str:
        required = schema.get("required", [])
        hints = {
            field: repr(it) if field in required else f"NotRequired[{it!r}]" for field, it in types.items()
        }
        if any(map(keyword.iskeyword, hints)):
            entries = ", ".join(f"{field!r}: {hint}" for field, hint in hints.items())
            self.definitions[name] = f"{name} = TypedDict({name!r}, {{{entries}}})"
            return name
        # Of a union's variants that are final, a type checker finds the one that has a key.
        lines = ["@final", f"class {name}(TypedDict):", f"    {schema.get('description', '')!r}"]
        for field, hint in hints.items():
            lines.append(f"    {field}: {hint}")
            if about := schema["properties"][field].get("description"):
                lines.append(f"    {about!r}")
        self.definitions[name] = "\n".join(lines)
        return name

    def method(self, verb: str, path: str, operation: Schema) -> str:
        name = operation["operationId"]
        content = operation.get("requestBody", {}).get("content", {})
        body = content.get("application/json", {}).get("schema", {})
        parameters = operation["parameters"]
        fields = {it["name"]: it["schema"] for it in parameters} | body.get("properties", {})
        required = [it["name"] for it in parameters if it["required"]] + body.get("required", [])
        spans = tuple(field for field, schema in fields.items() if is_span(schema))
        types = {field: self.type_of(schema, name + pascal(field)) for field, schema in fields.items()}
        types |= {field: types[field].replace("Span", "Duration") for field in spans}

        arguments = [f"{field}: {types.pop(field)}" for field in required]
        values = [f"{field!r}: {field}" for field in required]
        takes_bytes = "application/octet-stream" in content
        if takes_bytes:
            arguments.append("content: bytes | AsyncIterable[bytes]")
        for field in SET_BY_HANDLES.get(name, []):
            variable = field + "_" * keyword.iskeyword(field)
            arguments.append(f"{variable}: {types.pop(field)} | None = None")
            values.append(f"{field!r}: {variable}")
        if types:
            options = self.define(f"{name}Options", {"properties": fields}, types)
            arguments.append(f"**options: Unpack[{options}]")
            values.append("**options")

        request = f"Operation({verb.upper()!r}, {path!r}, {bool(body)}, {spans!r}), {{{', '.join(values)}}}"
        ((media, reply),) = operation["responses"]["200"]["content"].items()
        if media == "application/json":
            kind = self.type_of(reply["schema"], f"{name}Reply")
            call = f"cast({kind!r}, await self.call({request}{', content' * takes_bytes}))"
            head = "async def"
        else:
            item = reply.get("x-item-schema", {}).get("properties", {}).get("result", {})
            kind = self.type_of(item, f"{name}Item") if media == LINES else "bytes"
            kind = f"AbstractAsyncContextManager[AsyncIterator[{kind}]]"
            call = f"self.{'results' if media == LINES else 'chunks'}({request})"
            head = "def"
        snake = re.sub(r"(?<=.)([A-Z])", r"_\1", name).lower()
        signature = f"{head} {snake}({', '.join(['self', *arguments])}) -> {kind}"
        return f"    {signature}:\n        {operation['summary']!r}\n        return {call}"


def translate(document: Schema) -> tuple[str, str]:
    """The source of the types, and that of the operations."""
    translator = Translator(document["components"]["schemas"])
    methods = [
        translator.method(verb, path, operation)
        for path, operations in document["paths"].items()
        for verb, operation in operations.items()
    ]
    return translator.source(), "\n\n".join([OPERATIONS_HEAD, *methods]) + "\n"
