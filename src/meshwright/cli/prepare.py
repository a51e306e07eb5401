import os
from pathlib import Path
from typing import Annotated

import typer

from meshwright.config.settings import DataSettings


def prepare(
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT...", help="Files, folders or globs, also as URLs: text, JSON, Parquet, Arrow or CSV."
        ),
    ],
    tokenizer: Annotated[str, typer.Option(help="A hub name, a folder, or `bytes`.")],
    out: Annotated[Path, typer.Option(help="A new folder, to give as data.train.")],
    text_field: Annotated[
        str, typer.Option(help="The field of a record that holds its text.")
    ] = DataSettings().text_field,
    end_id: Annotated[
        int | None, typer.Option(min=0, help="The token that ends a document, in place of the tokenizer's.")
    ] = None,
    chat_template: Annotated[
        str | None, typer.Option(help="For conversations: a .jinja or JSON file, in place of the tokenizer's template.")
    ] = None,
    ignore_fields: Annotated[
        list[str] | None, typer.Option(help="For conversations: fields that the template may leave out, as a,b.")
    ] = None,
) -> None:
    """Tokenize a corpus of text or of conversations once. After a kill, the same command goes on."""
    from meshwright.data.prepare.destination import prepare_folder

    ignored = [name.strip() for names in ignore_fields or () for name in names.split(",")]
    folder = Path(os.path.expanduser(out))  # noqa: PTH111
    manifest = prepare_folder(inputs, tokenizer, text_field, folder, end_id, chat_template, ignored)
    kind = "conversation" if manifest.chat else "document"
    print(f"Prepared {sum(manifest.shards.values()):,} tokens of {manifest.documents:,} {kind}(s) in {out}")
