"""Parses the YAML of a job file or of a `--set` into plain Python values."""

import re
from typing import Any

from ruamel.yaml import YAML, events, nodes
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from sweeper.core.errors import InputError

MAX_DEPTH = 12
MAX_ALIASES = 50
MAX_VALUES = 200_000  # with aliases expanded
# No model says what type their values have, so `no` would be text there, and count as true.
_UNTYPED = {"params", "chat_options"}
_YES_OR_NO = "yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF"


def parse_yaml(text: str, where: str, key: str = "") -> Any:
    """Parse a text. `where` names it in messages, and `key` is the dotted job key that it sets.

    ruamel.yaml reads it as YAML 1.2. That alone would silently turn the commit 0123456 into 123456,
    the commit 12e4567 into infinity, a budget of 40.000 into 40, and a template's option `off` into
    text that counts as true. So such scalars are retagged or refused first.
    """
    try:
        _check_size(text, where)
        if (root := (reader := _make_reader()).compose(text)) is None:
            return None
        _retag_scalars(root, key.split("."))
        return reader.constructor.construct_document(root)
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        twice = re.match('found duplicate key "(.*?)"', error.problem or "")
        problem = f"the key '{twice[1]}' is given twice" if twice else error.problem
        raise InputError(f"{where}{line}: not valid YAML: {problem}.") from None
    except (YAMLError, ValueError, TypeError) as error:
        raise InputError(f"{where}: not valid YAML: {str(error).splitlines()[0]}.") from None


def _make_reader() -> Any:
    return YAML(typ="safe", pure=True)


def _retag_scalars(node: Any, path: list[str]) -> None:
    """Mend the tags of unquoted scalars that YAML would read otherwise than they are meant."""
    if isinstance(node, nodes.MappingNode):
        for key, value in node.value:
            _retag_scalars(value, [*path, str(key.value)])
    elif isinstance(node, nodes.SequenceNode):
        for item in node.value:
            _retag_scalars(item, path)
    elif node.style:  # it is in quotes
        return
    elif re.fullmatch(r"[1-9]\d{0,2}\.000", node.value):
        problem = f"{node.value} may be a whole number or thousands; write it without the point"
        raise MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
    elif _UNTYPED.intersection(path):
        if re.fullmatch(_YES_OR_NO, node.value):
            node.tag = "tag:yaml.org,2002:bool"
    elif re.fullmatch(r"0\w+|[\d.]+[eE]\d+", node.value):
        node.tag = "tag:yaml.org,2002:str"  # a commit or a token's text; a number's key converts it


def _check_size(text: str, where: str) -> None:
    """Refuse a document that is too deep or too large, from its events, before it is built."""
    open_nodes: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    values = aliases = 0
    for event in _make_reader().parse(text):
        if isinstance(event, events.CollectionStartEvent):
            open_nodes.append((event.anchor, values))
            sizes[event.anchor] = MAX_VALUES + 1  # what an alias inside its own anchor comes to
        elif isinstance(event, events.CollectionEndEvent):
            anchor, before = open_nodes.pop()
            sizes[anchor] = values - before + 1
        elif isinstance(event, events.AliasEvent):
            aliases += 1
            values += sizes.get(event.anchor, 1)
        values += 1
        for count, limit, what in (
            (len(open_nodes), MAX_DEPTH, "levels of nesting"),
            (aliases, MAX_ALIASES, "aliases"),
            (values, MAX_VALUES, "values, counting what its aliases repeat"),
        ):
            if count > limit:
                raise InputError(f"{where} has more than {limit:,} {what}.")
