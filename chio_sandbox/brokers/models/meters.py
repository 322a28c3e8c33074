"""Reading usage out of replies. Usage that is missing, partial or absurd counts as none."""

from typing import Any, NamedTuple

from chio_sandbox.brokers.models.endpoints import CHAT, RESPONSES
from chio_sandbox.brokers.models.request import Request

_MAX_TOKENS = 1 << 31
_COUNTS = (  # all that is read of a message's usage, so that a stream of other names piles up nothing
    *("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "cache_creation"),
    *("server_tool_use", "iterations"),
)
_Object = dict[str, Any]


class Usage(NamedTuple):
    """No token is counted twice."""

    input: int
    output: int
    cache_read: int = 0
    cache_write: int = 0
    cache_write_long: int = 0
    web_searches: int = 0

    @property
    def all_input(self) -> int:
        return self.input + self.cache_read + self.cache_write + self.cache_write_long


class Meter:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._reported: object = None
        self.is_final = False  # the usage, if any, is that of the whole call
        self.has_ended = False  # the worker has been told how the reply ends
        self.was_rejected = False
        self.served: dict[str, str] = {}  # those of the request's modes that the reply confirms

    def see_reply(self, reply: _Object) -> None:
        self._reported, self.is_final = reply.get("usage"), True
        self._see_modes(reply, self._reported)

    def see_event(self, event: _Object) -> bool:
        """Returns whether the event is for the worker."""
        raise NotImplementedError

    def see_done(self) -> None:
        """The stream has said [DONE], or has ended in good order."""

    def usage(self) -> Usage | None:
        try:
            usage = self._counted(_object(self._reported)) if self.is_final else None
        except ValueError:
            return None
        return usage if usage and usage.all_input and 0 <= min(usage) <= max(usage) < _MAX_TOKENS else None

    def _see_modes(self, *holders: object) -> None:
        for name, asked in self._request.modes.items():
            for stated in (holder.get(name) for holder in holders if isinstance(holder, dict)):
                if stated == asked:
                    self.served[name] = asked
                elif stated is not None:
                    self.served.pop(name, None)

    def _counted(self, reported: _Object) -> Usage:
        raise NotImplementedError

    def _writes(self, total: int, lives: object, short_life: str) -> tuple[int, int]:
        """Short-lived and long-lived. If the reply doesn't say which they were, the request does."""
        if not lives:
            return (0, total) if self._request.may_cache_long else (total, 0)
        short = _count(_object(lives), short_life, 0)
        return short, max(total - short, 0)

    def _counted_as_openai(self, reported: _Object, input_name: str, output_name: str) -> Usage:
        whole, details = _count(reported, f"{input_name}_tokens"), _object(reported.get(f"{input_name}_tokens_details"))
        read, written = _count(details, "cached_tokens", 0), _count(details, "cache_write_tokens", 0)
        # Some servers leave reasoning out of the output, but not out of the total.
        output = max(_count(reported, f"{output_name}_tokens"), _count(reported, "total_tokens", 0) - whole)
        writes = self._writes(written, details.get("cache_write_tokens_details"), "ttl_30m_tokens")
        return Usage(whole - read - written, output, read, *writes)


class _Chat(Meter):
    def see_event(self, event: _Object) -> bool:
        self._see_modes(event)
        choices = event.get("choices") or []
        if event.get("error") or (
            isinstance(choices, list) and any(isinstance(one, dict) and one.get("finish_reason") for one in choices)
        ):
            self.has_ended = True
        if event.get("error"):
            self._reported = None  # a count so far may not be the last word
        if not event.get("usage"):
            return True
        self._reported = event["usage"]
        self.is_final = self.has_ended and not choices and not event.get("error")
        # A client that didn't ask for this chunk may take every chunk to have a choice.
        return bool(choices or event.get("error")) or self._request.wants_usage

    def see_done(self) -> None:
        self.is_final = self.has_ended = True

    def _counted(self, reported: _Object) -> Usage:
        return self._counted_as_openai(reported, "prompt", "completion")


class _Responses(Meter):
    def see_reply(self, reply: _Object) -> None:
        if reply.get("status") not in ("queued", "in_progress"):
            super().see_reply(reply)

    def see_event(self, event: _Object) -> bool:
        if event.get("type") in ("response.completed", "response.incomplete", "response.failed"):
            reply = event.get("response")
            self.see_reply(reply if isinstance(reply, dict) else {})
        self.has_ended |= self.is_final or event.get("type") == "error"
        return True

    def _counted(self, reported: _Object) -> Usage:
        return self._counted_as_openai(reported, "input", "output")


class _Messages(Meter):
    _has_total = False

    def see_event(self, event: _Object) -> bool:
        kind = event.get("type")
        if kind in ("message_start", "message_delta"):
            holder = event.get("message") if kind == "message_start" else event
            counts = holder.get("usage") if isinstance(holder, dict) else None
            counts = counts if isinstance(counts, dict) else {}
            given = {name: counts[name] for name in (*_COUNTS, *self._request.modes) if counts.get(name) is not None}
            self._reported = _object(self._reported) | given  # each count is the total so far
            self._see_modes(given)
            self._has_total = kind == "message_delta" and "output_tokens" in given
        elif kind == "message_stop":
            self.is_final, self.has_ended = self._has_total, True
        elif kind == "error":
            self.was_rejected, self.has_ended = self._reported is None, True
        return True

    def _counted(self, reported: _Object) -> Usage:
        steps = reported.get("iterations") or []
        if not isinstance(steps, list):
            raise ValueError
        compactions = [step for step in steps if _object(step).get("type") == "compaction"]  # not in the totals
        return Usage(*map(sum, zip(*map(self._step, (reported, *compactions)), strict=True)))

    def _step(self, reported: _Object) -> Usage:
        written = _count(reported, "cache_creation_input_tokens", 0)
        return Usage(
            _count(reported, "input_tokens"),
            _count(reported, "output_tokens"),
            _count(reported, "cache_read_input_tokens", 0),
            *self._writes(written, reported.get("cache_creation"), "ephemeral_5m_input_tokens"),
            _count(_object(reported.get("server_tool_use")), "web_search_requests", 0),
        )


def meter_for(request: Request) -> Meter:
    return {CHAT: _Chat, RESPONSES: _Responses}.get(request.endpoint, _Messages)(request)


def _object(value: object) -> _Object:
    if not isinstance(value, dict | None):
        raise ValueError
    return value or {}


def _count(counts: _Object, name: str, absent: int | None = None) -> int:
    value = absent if counts.get(name) is None else counts[name]
    if type(value) is not int or not 0 <= value < _MAX_TOKENS:
        raise ValueError
    return value
