import codecs

import pytest

from meshwright.data.read import compression, pieces
from meshwright.data.tokenize.loading import load_tokenizer
from meshwright.errors import InputError


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_CHARS", 250)
    monkeypatch.setattr(compression, "BLOCK_BYTES", 7)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_marks_encodings_and_line_ends_leave_no_trace(tmp_path, stream, prose, encoding, newline):
    clean = prose[:500] + "\n"
    (tmp_path / "a.txt").write_bytes(("\ufeff" + clean.replace("\n", newline)).encode(encoding))
    assert stream(tmp_path / "a.txt") == [*clean.encode(), 256]


@pytest.mark.parametrize("spaces", [True, False])
@pytest.mark.parametrize("style", ["gpt2", "llama3", "llama2", "mistral"])
def test_pieces_give_the_tokens_of_the_whole_document(tmp_path, stream, make_tokenizer, prose, style, spaces):
    document = prose if spaces else prose.replace(" ", "\n").replace("\n\n", "\n")
    (tmp_path / "a.txt").write_text(document, encoding="utf-8")
    folder = make_tokenizer(style)
    assert stream(tmp_path / "a.txt", folder) == load_tokenizer(str(folder)).encode([pieces.Piece(document)]).tolist()


def test_an_indented_table_is_not_cut_inside_its_white_space(tmp_path, stream, make_tokenizer):
    document, folder = "(mesh),\n    " * 500, make_tokenizer()
    (tmp_path / "a.txt").write_text(document)
    assert stream(tmp_path / "a.txt", folder) == load_tokenizer(str(folder)).encode([pieces.Piece(document)]).tolist()


def test_text_with_no_place_to_cut_stays_bounded_and_whole(tmp_path, stream, make_tokenizer):
    document, path = "meshthe" * 300, tmp_path / "a.txt"
    path.write_text(document)
    assert max(len(piece.text) for piece in pieces.cut([document])) == pieces.PIECE_CHARS
    backend = load_tokenizer(str(folder := make_tokenizer()))._backend
    assert "".join(map(backend.id_to_token, stream(path, folder))) == f"<s>{document}</s>"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"one\r\ntwo\r\nthree\r\ncaf\xe9 au lait", "line 4: byte 0xe9"),
        (codecs.BOM_UTF8 + b"\n\n\xff", "line 3: byte 0xff"),
        (b"one\rtwo\r\xff", "line 3: byte 0xff"),
        ("a\n数".encode()[:-1], "line 2: byte 0xe6"),
        ("one\ntwo\nx".encode("utf-16")[:-1], "line 3: .* utf-16"),
        (b"one\ntwo\nthree\n\0", "line 4: a NUL"),
        ("one".encode("utf-16-le"), "line 1: .*UTF-16 without"),
    ],
)
def test_refuses_what_is_not_text_by_file_and_line(tmp_path, open_data, content, message):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(InputError, match=rf"a\.txt, {message}"):
        open_data(tmp_path / "a.txt")
    assert not [path for path in (tmp_path / "cache").iterdir() if path.is_dir()]
