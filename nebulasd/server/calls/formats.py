"""Parses a request's structured output format: OpenAI's formats, or vLLM's `structured_outputs`."""

from dataclasses import dataclass
from typing import Any

from nebulasd import checks
from nebulasd.server.calls.body import Json, fields_of, one_of, refuse_the_rest


@dataclass(frozen=True)
class Format:
    field: str  # the format's path in the request, for error messages
    outputs: Json  # as `SamplingParams.structured_outputs` takes it


def read_format(body: Json, name: str, given: Any, flat: bool = False) -> Format | None:
    """Return the requested format, if any. `given` is the value of the OpenAI-style field called `name`.

    With `flat`, as in Responses and Messages, the schema need not be nested under `json_schema`.
    """
    openai = None if given is None else _openai_format(name, fields_of(name, given), flat)
    outputs = fields_of("structured_outputs", body.pop("structured_outputs", {}))
    if openai and outputs:
        raise checks.bad("structured_outputs", f"cannot be used together with {name}")
    return Format("structured_outputs", outputs) if outputs else openai


def _openai_format(name: str, given: Json, flat: bool) -> Format | None:
    """Parse an OpenAI-style format leniently.

    Servers differ on where the schema goes, and llama.cpp accepts one beside `json_object`.
    """
    kind = one_of(f"{name}.type", given.pop("type", None), "text", "json_object", "json_schema")
    if "json_schema" in given or (kind == "json_schema" and not flat and "schema" not in given):
        inner = fields_of(f"{name}.json_schema", given.pop("json_schema", None))
        refuse_the_rest(_without_notes(given), {}, f"{name}.")
        name, given = f"{name}.json_schema", inner
    wanted = kind == "json_schema" or (kind == "json_object" and "schema" in given)
    schema = checks.mapping(f"{name}.schema", given.pop("schema", None)) if wanted else None
    refuse_the_rest(_without_notes(given), {}, f"{name}.")
    if schema is not None:
        return Format(
            f"{name}.schema", {"json": {"type": "object"} | schema if kind == "json_object" else schema}
        )
    return Format(name, {"json_object": True}) if kind == "json_object" else None


def _without_notes(given: Json) -> Json:
    return {key: value for key, value in given.items() if key not in ("name", "description", "strict")}
