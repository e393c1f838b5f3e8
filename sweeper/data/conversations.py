"""Reads rows that have a system message or earlier turns of a chat."""

import json
import logging
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import polars as pl

from sweeper.core.errors import InputError
from sweeper.data.tables import Table, parse_list

if TYPE_CHECKING:
    from sweeper.model.template import Template

log = logging.getLogger(__name__)

CHAT_COLUMNS = ("system", "messages")
SHAREGPT = "conversations"
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
}


def parse_sharegpt(table: Table) -> Table:
    """Turn ShareGPT's `conversations` into `messages`. With no y, the last reply is the target."""
    frame, rows, kept = table.frame, [], []
    if "messages" in frame:
        raise InputError(f"{table.path} has both messages and {SHAREGPT}. Keep one.")
    has_target = any(name in frame for name in ("y", "y_ids", "y_any", "y_any_ids"))
    for number, cell in enumerate(frame[SHAREGPT].to_list()):
        try:
            turns, reply = _split_off_reply(parse_list(cell), needs_reply=not has_target)
        except (LookupError, TypeError):
            example = '[{"from": "human", "value": "Hello"}]'
            raise table.error(number, f"{SHAREGPT} should be a list such as {example}") from None
        if turns and turns[-1]["role"] != "system":
            rows.append((json.dumps(turns), reply))
            kept.append(number)
    if not kept:
        raise InputError(f"{table.path}: no conversation has a turn of the user's and a reply.")
    if left_out := frame.height - len(kept):
        log.warning(
            "%s: %s of the conversations are left out, as they lack a user's turn or its reply.",
            table.path,
            f"{left_out:,}",
        )
    parsed = pl.DataFrame(rows, {"messages": pl.String, "y": pl.String}, orient="row")
    table = table.take(kept)
    return replace(table, frame=table.frame.with_columns(parsed.drop(["y"] * has_target)))


def _split_off_reply(listed: Any, needs_reply: bool) -> tuple[list[dict[str, Any]], str | None]:
    """Return the turns before the last reply, and that reply."""
    said = [(t["from"], t["value"]) if "from" in t else (t["role"], t["content"]) for t in listed]
    turns, reply = [{"role": _ROLES.get(role, role), "content": text} for role, text in said], None
    while needs_reply and turns and not (turns[-1]["role"] == "assistant" and turns[-1]["content"]):
        turns.pop()
    if turns and turns[-1]["role"] == "assistant":
        reply = turns[-1]["content"] + ""
    while turns and turns[-1]["role"] == "assistant":
        turns.pop()
    return turns, reply


def parse_conversations(table: Table, template: "Template") -> Table:
    """Set `x0` to the last turn, and `messages` to all turns as JSON, or null if there is one."""
    frame = table.frame
    present = [name for name in CHAT_COLUMNS if name in frame and table.is_filled(name)]
    if not present:
        return replace(table, frame=frame.with_columns(messages=pl.lit(None, pl.String)))
    if not template.chat:
        raise InputError(
            f"{table.path} holds chats, in its column "
            f"{SHAREGPT if SHAREGPT in frame else present[0]}. Add --set "
            "prompt.placement=chat_user, or another chat placement; or take that column out."
        )
    states, conversations = [], []
    for number, row in enumerate(frame.iter_rows(named=True)):
        try:
            turns = _assemble_turns(row)
        except ValueError as error:
            raise table.error(number, str(error)) from None
        states.append(turns[-1]["content"])
        conversations.append(json.dumps(turns, default=str) if len(turns) > 1 else None)
    columns = {"x0": states, "messages": conversations}
    frame = frame.with_columns(
        pl.Series(name, values, pl.String) for name, values in columns.items()
    )
    return replace(table, frame=frame)


def _assemble_turns(row: dict[str, Any]) -> list[dict[str, Any]]:
    """Merge a row's `system`, `messages` and `x0` into turns that end with the user's."""
    turns, state, system = _parse_messages(row.get("messages")), row.get("x0"), row.get("system")
    has_ids = row.get("x0_ids") not in (None, "")
    if not isinstance(system, str | None) or not isinstance(state, str | None):
        raise ValueError("system and x0 should be text")
    if not turns or turns[-1]["role"] != "user":
        if turns and not (state or has_ids):
            raise ValueError(
                f"messages ends with a turn of the {turns[-1]['role']}. End it with the user's, "
                "which is the state, and put any start of the reply in a column prefill"
            )
        turns.append({"role": "user", "content": state or ""})
    elif not isinstance(turns[-1]["content"], str):
        raise ValueError("the content of the last turn in messages should be text")
    elif state and not has_ids and state != turns[-1]["content"]:
        raise ValueError("x0 and the last turn in messages are both the state, and they differ")
    if system and turns[0]["role"] != "system":
        turns.insert(0, {"role": "system", "content": system})
    elif system and system != turns[0]["content"]:
        raise ValueError("system and the first turn in messages are different system messages")
    return turns


def _parse_messages(cell: Any) -> list[dict[str, Any]]:
    turns = parse_list(cell) or []
    if not isinstance(turns, list) or not all(
        isinstance(turn, dict) and isinstance(turn.get("role"), str) and "content" in turn
        for turn in turns
    ):
        raise ValueError('messages should be a list such as [{"role": "user", "content": "Hello"}]')
    # Parquet gives every turn the keys of all.
    return [
        {key: value for key, value in turn.items() if value is not None or key == "content"}
        for turn in turns
    ]
