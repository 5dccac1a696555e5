"""Files as editors and shells save them."""

import json

import pytest

from waypost import UsageError
from waypost._base.modules import load_module
from waypost._base.text import read_typed
from waypost.integrations.transcripts import import_transcript

ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be"]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_bom_tells_the_encoding(tmp_path, encoding, ending):
    (tmp_path / "file").write_bytes(f"\ufeffé{ending}😀".encode(encoding))
    assert read_typed(tmp_path / "file", "prompt") == "é\n😀"


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_what_is_not_text_is_refused_with_its_line(tmp_path, encoding):
    (tmp_path / "file").write_bytes("\ufeff上\n\n\udc00\nend".encode(encoding, "surrogatepass"))
    with pytest.raises(UsageError, match="at line 3"):
        read_typed(tmp_path / "file", "prompt")


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
def test_a_python_file_may_name_its_encoding(tmp_path, monkeypatch, encoding):
    monkeypatch.syspath_prepend(tmp_path)  # so that the path is put back afterwards
    (tmp_path / "tools.py").write_text(f"# coding: {encoding}\nword = 'é'\n", encoding=encoding)
    assert load_module(str(tmp_path / "tools.py")).word == "é"


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("bom", ["", "\ufeff"])
def test_a_transcript_that_is_torn_inside_a_character_keeps_its_whole_lines(store, tmp_path, encoding, bom):
    message = {"role": "user", "content": "é"}
    text = bom + json.dumps(message, ensure_ascii=False) + '\n{"role": "assistant", "content": "é'
    (tmp_path / "torn.jsonl").write_bytes(text.encode(encoding)[:-1])
    import_transcript(store, tmp_path / "torn.jsonl")
    (run,) = store.runs()
    assert store.read(run.id).messages == [message]
