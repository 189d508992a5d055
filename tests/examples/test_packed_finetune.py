import importlib.util
import re
from pathlib import Path

import huggingface_hub
import pytest
import transformers

from tilesieve.integrations.transformers import _step_mask

_spec = importlib.util.spec_from_file_location(
    "packed_finetune", Path(__file__).parents[2] / "examples/packed_finetune.py"
)
example = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(example)

TEXTS = [
    "The tide came in twice a day.\nThe boats rose with it, and fell again.",
    "Crème brûlée is cream, yolks and sugar, under a crust of caramel.",
    "A prime has two divisors.\nTwo is the only even one.",
]


@pytest.fixture
def files(tmp_path):
    paths = [tmp_path / f"{index}.txt" for index in range(len(TEXTS))]
    for path, text in zip(paths, TEXTS, strict=True):
        path.write_text(text, encoding="utf-8")
    return [str(path) for path in paths]


def step_losses(output):
    return [float(loss) for loss in re.findall(r"^step \d+: loss (\S+)", output, re.MULTILINE)]


def test_random_llama_matches_documents_alone_and_learns(files, device, tmp_path, capsys):
    example.main(
        [*files, "--random-llama", "--check", "--steps=3", f"--device={device}", f"--output={tmp_path}/out"]
    )
    output = capsys.readouterr().out
    assert "a row of 3 documents" in output
    assert "packed and alone match" in output
    first, second, third = step_losses(output)
    assert first > second > third
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").config.head_dim == 64


def test_check_fails_when_documents_see_one_another(files, device, monkeypatch):
    monkeypatch.setattr(transformers.masking_utils, "find_packed_sequence_indices", lambda _: None)
    monkeypatch.setattr(_step_mask.StepMask, "_document_spans", lambda *_: None)
    with pytest.raises(SystemExit, match="differ from those of its documents alone"):
        example.main([*files, "--random-llama", "--check", f"--device={device}"])


def test_pretrained_model_matches_documents_alone_and_learns(files, capsys):
    name = example.parse_arguments(files).model
    try:
        huggingface_hub.hf_hub_download(name, "config.json")
    except OSError as error:
        pytest.skip(f"{name} is out of reach: {error}")
    example.main([*files, "--check", "--steps=2", "--device=cpu"])
    output = capsys.readouterr().out
    assert "packed and alone match" in output
    first, second = step_losses(output)
    assert second < first < 6  # untrained weights would give ln(49152) = 10.8


def test_packing_fills_rows_and_splits_long_documents():
    documents = [[1, 2, 3], [4], list(range(10, 22)), [5, 6], [7, 8, 9]]
    assert example.pack(documents, 6) == [
        [[1, 2, 3], [10, 11, 12]],
        [[13, 14, 15, 16, 17, 18]],
        [[19, 20, 21], [5, 6]],
        [[7, 8, 9]],
    ]


def test_very_long_file_is_kept_whole():
    document = list(range(1_000_000))
    rows = example.pack([document], 1000)
    assert [token for row in rows for piece in row for token in piece] == document
    assert len(rows) == 1000


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r")])
def test_byte_order_mark_and_line_ends_do_not_change_the_text(encoding, newline, tmp_path):
    path = tmp_path / "saved.txt"
    path.write_text("Crème\nbrûlée\n", encoding=encoding, newline=newline)
    assert example.read_texts([path]) == ["Crème\nbrûlée\n"]


@pytest.mark.parametrize(
    ("text", "encoding"), [("Crème", "cp1252"), ("Crème", "utf-16"), ("plain", "utf-16-le")]
)
def test_other_encodings_are_refused(text, encoding, tmp_path):
    path = tmp_path / "saved.txt"
    path.write_text(text, encoding=encoding)
    with pytest.raises(SystemExit, match=r"saved\.txt is not UTF-8"):
        example.read_texts([path])


@pytest.mark.parametrize("name", ["absent.txt", "."])
def test_unreadable_path_is_named(name, tmp_path):
    with pytest.raises(SystemExit, match=re.escape(f"cannot read {tmp_path / name}")):
        example.read_texts([tmp_path / name])


def test_empty_files_are_skipped_aloud(files, tmp_path, capsys):
    empty = tmp_path / "empty.txt"
    empty.write_text(" \n")
    assert example.read_texts([empty, Path(files[0])]) == TEXTS[:1]
    assert "empty.txt" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="no text to train on"):
        example.read_texts([empty])
