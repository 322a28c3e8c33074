"""Finding what in a request can cost more than its bytes show."""

import re
from typing import Any

from msgspec import Struct, field

from chio_sandbox.brokers.models.endpoints import Fault, brief

# Fields with which a server may lift the cap or make several replies, whether or not the API's maker knows them.
CAP_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict", "num_predict")
REPLY_COUNTS = ("n", "best_of", "n_cmpl", "num_return_sequences")
# The values of each field that cost no more than leaving it out.
PLAIN_MODES = {
    "service_tier": ("auto", "default", "standard_only"),
    "speed": ("standard",),
    "inference_geo": ("global",),
}

# The tokens that a provider adds by itself. Each is above what either vendor documents.
_TOOL_PREAMBLE = 1000
_BUILT_IN_TOOL = 2000
_SCREEN_TOOL = 10_000
_IMAGE = {"anthropic": 8000, "openai": 50_000}

_FEATURE_FIELDS = {
    **dict.fromkeys(("previous_response_id", "conversation", "prompt", "container", "cached_content"), "stored_input"),
    **dict.fromkeys(("web_search_options", "search_parameters", "enable_search"), "web_search"),
    **dict.fromkeys(("fallbacks", "models"), "fallbacks"),
    **{name: name for name in ("audio", "background", "compaction", "plugins", "prediction")},
    "mcp_servers": "mcp",
}
_PREAMBLE_FIELDS = ("tools", "functions", "response_format", "text", "output_config", "output_format", "thinking")
_NESTED = ("content", "output", "source", "file", "tool", "tool_changes")
_PLAIN_TYPES = ("", "input_text", "message", "output_text", "text", "tool_result")
_PLAIN_FIELDS = {"cache_control", "content", "is_error", "role", "text", "tool_call_id", "tool_use_id", "type"}
_IMAGE_TYPES = {"anthropic": ("image",), "openai": ("image_url", "input_image", "computer_screenshot")}
_OWN_TOOLS = ("custom", "function", "namespace")
_WORKER_RUNS = ("apply_patch", "bash", "local_shell", "memory", "text_editor", "wait")
_SCREEN_TOOLS = ("browser_toolset", "computer", "computer_toolset", "computer_use")
_JUDGED = {
    *CAP_FIELDS,
    *REPLY_COUNTS,
    *PLAIN_MODES,
    *_FEATURE_FIELDS,
    *_PREAMBLE_FIELDS,
    *_NESTED,
    *("budget_tokens", "cache_control", "context_management", "data", "definition", "edits", "environment"),
    *("execution", "experimental", "file_id", "file_url", "id", "image_url", "include_usage", "input", "instructions"),
    *("messages", "modalities", "mode", "model", "reasoning", "stream", "stream_options", "system", "thread", "ttl"),
    *("type", "url"),
}


def _folded(key: str) -> str:
    return key.upper().casefold().replace("_", "").replace("-", "")


_SPELLINGS = {_folded(key): key for key in _JUDGED}
_SOUND = _JUDGED | _PLAIN_FIELDS


class Survey(Struct):
    api: str
    features: set[str] = field(default_factory=set)  # each needs a ceiling
    added_tokens: int = 0
    image_bytes: int = 0  # billed by the image, and not by the byte


def survey(api: str, request: dict[str, Any]) -> Survey:
    found = Survey(api)
    _check_spelling(request)
    found.features.update(name for key, name in _FEATURE_FIELDS.items() if request.get(key) not in (None, False, []))
    if any(request.get(key) for key in _PREAMBLE_FIELDS):
        found.added_tokens += _TOOL_PREAMBLE
    if re.search("(?<!re)search|deep-research|:online", request["model"].lower()):
        found.features.add("web_search")
    if request.get("modalities") not in (None, [], ["text"]):
        found.features.add("audio")
    if any(_kind(thread) != "create" for thread in _objects(request.get("thread"))):
        found.features.add("stored_input")
    for management in _objects(request.get("context_management")):
        if not all(_kind(edit).startswith("clear_") for edit in _objects(management.get("edits", management))):
            found.features.add("compaction")
    _look_at_reasoning(request, found)
    _look_at_tools(request.get("tools"), found)
    for key in ("messages", "input", "system", "instructions"):
        _look_at_blocks(request.get(key), found)
    for key in ("thinking", "stream_options"):
        _objects(request.get(key))
    return found


def _look_at_blocks(value: object, found: Survey) -> None:
    """Only where the APIs put blocks. A tool's arguments and schema are plain data, whatever they look like."""
    for block in _objects(value):
        kind = _kind(block)
        if kind in _PLAIN_TYPES and _PLAIN_FIELDS.issuperset(block):  # most of any conversation
            if not isinstance(content := block.get("content", ""), str):
                _look_at_blocks(content, found)
            continue
        if feature := _feature_of(block, kind):
            found.features.add(feature)
        if "image" in kind or kind == "computer_screenshot" or "image_url" in block:
            _look_at_image(block, found)
        _look_at_reasoning(block, found)
        for key in block.keys() & ("tools", "definition"):
            _look_at_tools(block[key], found)
        for key in block.keys() & _NESTED:
            _look_at_blocks(block[key], found)


def _feature_of(block: dict[str, Any], kind: str) -> str | None:
    by_id = block.get("id") and not any(block[key] for key in block if key not in ("id", "type", "status", "summary"))
    if by_id or block.get("file_id") or kind in ("item_reference", "image_generation_call"):
        return "stored_input"
    if kind == "reasoning" and block.get("id") and not block.get("encrypted_content"):
        return "stored_input"
    if kind.endswith("url") and kind != "image_url":
        return "url_input"
    if block.get("file_url"):
        return "url_input"
    if "audio" in kind or block.get("audio"):
        return "audio"
    if "video" in kind:
        return "video"
    if kind in ("file", "input_file"):
        return "documents"
    if kind == "document" and any(_kind(source) not in ("text", "content") for source in _objects(block.get("source"))):
        return "documents"  # a PDF's pages are compressed, and each is billed as an image too
    return "compaction" if kind == "compaction_trigger" else None


def _look_at_image(block: dict[str, Any], found: Survey) -> None:
    found.added_tokens += _IMAGE[found.api]
    places = [place.get("url") for place in _objects(block.get("image_url"))] or [block.get("image_url")]
    if not all(place is None or (isinstance(place, str) and place.startswith("data:")) for place in places):
        found.features.add("url_input")
    elif block.get("type") in _IMAGE_TYPES[found.api]:
        source = block.get("source")
        inline = source.get("data") if found.api == "anthropic" and isinstance(source, dict) else places[0]
        found.image_bytes += len(inline) if isinstance(inline, str) else 0


def _look_at_tools(value: object, found: Survey) -> None:
    """A tool is taken for hosted unless the worker is known to be the one who runs it."""
    for tool in _objects(value):
        family = re.sub(r"(_preview|_[0-9_]+)+$", "", str(tool.get("type") or "custom")[:100])
        is_local = (family == "tool_search" and tool.get("execution") == "client") or (
            family == "shell" and [_kind(place) for place in _objects(tool.get("environment"))] == ["local"]
        )
        if family in _SCREEN_TOOLS:
            found.added_tokens += _SCREEN_TOOL
        elif family in _WORKER_RUNS or is_local:
            found.added_tokens += _BUILT_IN_TOOL
        elif family not in _OWN_TOOLS:
            found.features.add(re.sub("[^a-z0-9]", "_", family.lower().removesuffix("_toolset"))[:60] or "unknown")
        elif not (tool.get("type") or tool.get("name") or tool.get("function")):
            found.features.add("untyped_tool")  # as in {"google_search": {}}
        _look_at_tools(tool.get("tools"), found)


def _look_at_reasoning(holder: dict[str, Any], found: Survey) -> None:
    for reasoning in _objects(holder.get("reasoning")):
        if reasoning.get("mode") not in (None, "standard") or reasoning.get("experimental"):
            found.features.add("extended_reasoning")


def _objects(value: object) -> list[dict[str, Any]]:
    if isinstance(value, dict):
        _check_spelling(value)
        return [value]
    return [each for item in value for each in _objects(item)] if isinstance(value, list) else []


def _kind(block: dict[str, Any]) -> str:
    kind = block.get("type")
    return kind.lower() if isinstance(kind, str) else ""


def _check_spelling(fields: dict[str, Any]) -> None:
    """Some servers read "Model" or "maxTokens" as the field that we judged under its usual name."""
    if _SOUND.issuperset(fields):
        return
    for key in fields.keys() - _SOUND:
        if usual := _SPELLINGS.get(_folded(key)):
            raise Fault(f'the field "{brief(key)}" could be taken for "{usual}"; spell it that way', 400)
