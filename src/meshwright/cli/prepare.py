import os
from pathlib import Path
from typing import Annotated

import typer

from meshwright.config.settings import DataSettings


def prepare(
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT...", help="Files, folders, globs or hf://datasets/...: text, JSON, Parquet, Arrow or CSV."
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
) -> None:
    """Tokenize a corpus once. After a kill, the same command goes on."""
    from meshwright.data.prepare.destination import prepare_folder

    manifest = prepare_folder(inputs, tokenizer, text_field, Path(os.path.expanduser(out)), end_id)  # noqa: PTH111
    print(f"Prepared {sum(manifest.shards.values()):,} tokens of {manifest.documents:,} document(s) in {out}")
