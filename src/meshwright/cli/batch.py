import json
import textwrap
from dataclasses import asdict
from typing import Annotated

import typer

from meshwright.cli.arguments import AsJson
from meshwright.cli.tables import printable
from meshwright.runlog.folder import RunFolder
from meshwright.storage.files import place


def batch(run_dir: str, step: Annotated[int, typer.Argument(min=1)], as_json: AsJson = False) -> None:
    """Show the samples that a step trained on, or will."""
    from meshwright.trainer.replay import replay_batch

    found = replay_batch(RunFolder(place(run_dir)), step)
    if as_json:
        print(json.dumps(asdict(found)))
        return
    how = "will train on these" if found.loss is None else f"had loss {found.loss:.4f} on these"
    print(f"Step {step} {how} {len(found.samples)} sample(s). data.skip_steps={found.batch_number} passes over them.")
    if any(sample.conversations for sample in found.samples):
        print("In a conversation, the text after + counts in the loss, and the text after | does not.")
    for row, sample in enumerate(found.samples):
        counted = f"{sum(sample.loss_mask):,} of {len(sample.tokens):,} tokens count in the loss"
        where = (
            f"{len(sample.conversations):,} conversation(s)"
            if sample.conversations
            else f"from token {sample.position:,}"
        )
        print(printable(f"\n[{row}] {sample.source}, {where}, epoch {sample.epoch}; {counted}"))
        if not sample.conversations:
            _show(" ".join(map(str, sample.tokens)) if sample.text is None else sample.text)
        for conversation in sample.conversations:
            print(f"  Conversation {conversation.number:,}:")
            for stretch in conversation.stretches:
                if text := stretch.text.strip("\n"):
                    _show(text, "+" if stretch.counted else "|")


def _show(text: str, mark: str = "|") -> None:
    print(textwrap.indent(printable(text), f"  {mark} "))
