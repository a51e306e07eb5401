"""Records of conversations to token ids, and to the index that says which of those count in the loss."""

import bisect
import json
from array import array
from collections.abc import Callable, Sequence
from datetime import date
from typing import NamedTuple

import numpy as np

from meshwright.data.chat.conversation import conversation_of
from meshwright.data.chat.template import ChatTemplate, Unusable, prints_date, read_templates
from meshwright.data.chat.turns import TurnFinder
from meshwright.data.read.records import Record
from meshwright.data.tokenize.base import Ids, Tokenizer
from meshwright.data.tokenize.folder import DEFAULT_TEMPLATE
from meshwright.data.tokenize.hub import HubTokenizer
from meshwright.errors import InputError

# Raise it when the same records, template and tokenizer would give other tokens or another mask.
_RULES_VERSION = 1


class ChatOptions(NamedTuple):
    template_file: str | None = None
    """In place of the tokenizer's own template."""
    ignore_fields: Sequence[str] = ()
    today: Callable[[], date] = date.today
    """Called only for a template that prints the date."""


class EncodedChats(NamedTuple):
    tokens: Ids
    lengths: Ids
    """Their part of the `ConversationIndex`."""
    stop_ids: frozenset[int]
    """The tokens after which the assistant has no more to say."""
    texts: list[str]


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer, options: ChatOptions) -> None:
        tokenizer.check_can_encode()
        if not isinstance(tokenizer, HubTokenizer):
            raise InputError(
                "Conversations need a tokenizer with special tokens, and `bytes` has none that a chat template can "
                "spell. Give a chat model's in data.tokenizer or --tokenizer."
            )
        (self.tokenizer, self.splitting), file = tokenizer.for_conversations(), options.template_file
        self.templates = read_templates(file) if file else tokenizer.folder.chat_templates()
        origin = file or str(tokenizer.folder.path)
        if DEFAULT_TEMPLATE not in self.templates:
            raise InputError(
                f"The data holds conversations, and {origin} has no default chat template to render them with. Give "
                "one in data.chat_template or --chat-template, such as the tokenizer_config.json of a chat model."
            )
        self.today = options.today() if prints_date(self.templates) else None
        tokens = tokenizer.folder.named_tokens()
        self._template = ChatTemplate(self.templates, origin, tokens, self.today)
        self._finder = TurnFinder(self._template, tokenizer.added_tokens(), options.ignore_fields)
        deciding = [tokenizer.content, tokenizer.end_id, self.templates, tokens, sorted(options.ignore_fields)]
        self.recipe = json.dumps([_RULES_VERSION, *deciding, self.splitting, str(self.today)], sort_keys=True)
        """It changes with anything that would change the result."""

    def encode(self, records: Sequence[Record]) -> EncodedChats:
        tokens, lengths, stop_ids, texts = array("I"), array("I"), set(), []
        for record in records:
            try:
                conversation = conversation_of(record.fields)
                text, turns = self._finder.render(conversation)
                ids, ends = self.tokenizer.encode_with_ends(text)
                counted = self._counted(ids, ends, turns)
            except Unusable as error:
                raise InputError(f"{record.where}: {error}.") from error
            edges = [0, *(edge for turn in counted.values() for edge in (turn.start, turn.stop)), len(ids), len(ids)]
            tokens.extend(ids)
            lengths.extend(np.diff(edges).tolist())
            texts.append(text)
            # Some templates end an earlier turn with a token that does not end the last.
            calls = [at for at in counted if conversation.messages[at].get("tool_calls")]
            stop_ids |= {ids[counted[at].stop - 1] for at in (*calls, max(counted))}
        return EncodedChats(np.array(tokens, np.uint32), np.array(lengths, np.uint32), frozenset(stop_ids), texts)

    def _counted(self, ids: Sequence[int], ends: Sequence[int], turns: dict[int, range]) -> dict[int, range]:
        """From characters to the tokens that overlap them. Nothing predicts the first token, so that never counts."""
        counted, earliest = {}, 1
        for at, turn in turns.items():
            first, last = max(earliest, bisect.bisect_right(ends, turn.start)), bisect.bisect_left(ends, turn.stop)
            if not first <= last < len(ids) or not self.tokenizer.is_special(ids[last]):
                raise Unusable(
                    f"{self._template} gives no loss mask: with this tokenizer, message {at + 1} does not end in a "
                    "special token of its own. Use the template with the tokenizer that it was written for"
                )
            counted[at], earliest = range(first, last + 1), last + 1
        return counted
