"""An episode's messages as one model reads and writes them: in its template's format for tools, or in a fallback."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from solorl.errors import InputError
from solorl.records import Reply, Tokens
from solorl.tasks.agents.environment import Said
from solorl.tasks.agents.formats import FORMATS, HERMES, Call, Format
from solorl.tasks.chat import Chat
from solorl.tasks.grading.thoughts import split_thought

Schemas = Sequence[Mapping[str, Any]]
Options = Mapping[str, Any] | None

_LISTING = (
    "You can call these tools:\n{tools}\n"
    'To call one, write <tool_call>{{"name": "NAME", "arguments": {{...}}}}</tool_call>'
)
_PROBE = Call("probe_tool", {"text": "probe"})
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "Any."}}, "required": []}
_SCHEMA = {"type": "function", "function": {"name": _PROBE.name, "description": "A probe.", "parameters": _PARAMETERS}}


class Dialogue:
    def __init__(self, chat: Chat, stop_ids: Tokens) -> None:
        self.chat, self.stop_ids = chat, stop_ids

    @cached_property
    def own_format(self) -> Format | None:
        """The one that reads back a call as the template writes it, if the template also shows tools and results."""
        chat, options = self.chat, {"tools": [_SCHEMA]}
        with suppress(InputError):
            written = chat.written({"role": "assistant", "content": "", "tool_calls": [_PROBE.to_json()]}, options)
            result, _ = chat.encode_next([{"role": "tool", "name": _PROBE.name, "content": "outcome"}], "", options)
            if self._template_lists_tools and "outcome" in chat.tokenizer.decode(result):
                for each in FORMATS.values():
                    if [call[:3] for call in each.parse(split_thought(written).said)[1]] == [_PROBE[:3]]:
                        return each
        return None

    @cached_property
    def _template_lists_tools(self) -> bool:
        with suppress(InputError):
            ids, _ = self.chat.encode([{"role": "user", "content": "?"}], "", {"tools": [_SCHEMA]})
            return _PROBE.name in self.chat.tokenizer.decode(ids)
        return False

    @property
    def passes_over_own_format(self) -> bool:
        return self.own_format is None and self._template_lists_tools

    def opening(
        self, messages: Sequence[Said], schemas: Schemas, prefill: str = "", options: Options = None
    ) -> tuple[Tokens, bool]:
        """The prompt's ids, and whether it leaves a thought open."""
        if schemas and self.chat.is_rendered(messages):
            raise InputError("the prompt is in the chat template already, so tools have no place in it. Give it plain.")
        if schemas and not self.own_format:
            messages = self._with_listing(messages, schemas)
        return self.chat.encode(
            self._readable(messages) if schemas else messages, prefill, self._with(schemas, options)
        )

    def bridge(
        self, last_id: int, messages: Sequence[Said], schemas: Schemas, prefill: str = "", options: Options = None
    ) -> tuple[Tokens, bool]:
        """What stands between a turn that ended with `last_id` and the next, and whether it leaves a thought open."""
        closed_by = last_id if last_id in self.stop_ids else None
        return self.chat.encode_next(self._readable(messages), prefill, self._with(schemas, options), closed_by)

    def written(self, message: Said, schemas: Schemas) -> str:
        """The text that the model would sample for a message of its own."""
        if message.get("tool_calls") and self.own_format:
            return self.chat.written(message, self._with(schemas, None))
        return _as_text(message)["content"]

    def calls(self, reply: Reply, opening: str) -> tuple[str, list[Call]]:
        """What a reply says beside its calls, and the calls. One that is only thought of does not count.

        `opening` was written for the model. The ids are read anew, since a call's marks may be special tokens.
        """
        ids = reply.sampled_ids[:-1] if reply.sampled_ids[-1] in self.stop_ids else reply.sampled_ids
        said = split_thought(opening + self.chat.spelled(ids), reply.thinking).said
        rest, calls = (self.own_format or HERMES).parse(said)
        return (rest if calls else reply.text), calls

    def _with(self, schemas: Schemas, options: Options) -> dict[str, Any]:
        """Some templates print instructions even for an empty list of tools."""
        return {**(options or {}), **({"tools": [*schemas]} if schemas and self.own_format else {})}

    def _with_listing(self, messages: Sequence[Said], schemas: Schemas) -> list[Said]:
        tools = "\n".join(json.dumps(schema.get("function", schema), ensure_ascii=False) for schema in schemas)
        listing, (first, *rest) = _LISTING.format(tools=tools), messages
        if first["role"] == "system":
            return [{**first, "content": f"{first['content']}\n\n{listing}"}, *rest]
        if self.chat.takes_system():
            return [{"role": "system", "content": listing}, *messages]
        return [{**first, "content": f"{listing}\n\n{first['content']}"}, *rest]

    def _readable(self, messages: Sequence[Said]) -> list[Said]:
        """Without a format of the template's, calls become text, and results one turn of the user's."""
        if not any(each["role"] == "tool" or "tool_calls" in each for each in messages) or self.own_format:
            return list(messages)
        plain: list[Said] = []
        for message in map(_as_text, messages):
            if plain and plain[-1]["role"] == message["role"] == "user":
                message["content"] = f"{plain.pop()['content']}\n{message['content']}"
            plain.append(message)
        return plain


def _as_text(message: Said) -> Said:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"}
    functions = [call.get("function", call) for call in message.get("tool_calls") or ()]
    calls = [json.dumps({key: each[key] for key in ("name", "arguments")}, ensure_ascii=False) for each in functions]
    parts = [message.get("content") or "", *(f"<tool_call>{call}</tool_call>" for call in calls)]
    return {"role": message["role"], "content": "\n".join(filter(None, parts))}
