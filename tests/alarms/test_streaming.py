import gzip
import io
import json
import random
import tracemalloc

import pytest

from perflab.alarms import parse, scanning
from perflab.errors import InputError
from tests.alarms import logs
from tests.alarms.logs import EVERY_KIND, every_kind, fields, noise

SAVED_AS = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 with no bom": lambda text: text.encode("utf-16-le"),
    "utf-16 big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "stray bytes": lambda text: b"\xff\xc3(\x00\n" + text.encode().replace(b"loss 2", b"\xe9\x80"),
    "truncated while open": lambda text: bytes(20_000) + text.encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzipped utf-16": lambda text: gzip.compress(text.encode("utf-16")),
    "two gzip members": lambda t: gzip.compress(t[:99].encode()) + gzip.compress(t[99:].encode()),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_as_people_save_them(form, tmp_path):
    path = tmp_path / "job.out"
    path.write_bytes(data := SAVED_AS[form](every_kind()))
    assert fields(parse(path)) == fields(parse(io.BytesIO(data))) == EVERY_KIND


def notebook(**options):
    text = every_kind()
    outputs = [
        {"output_type": "stream", "name": "stderr", "text": text[:150].splitlines(True)},
        {"output_type": "stream", "name": "stdout", "text": "epoch 1\n"},
        {"output_type": "display_data", "data": {"image/png": "A" * 100}},
        {"output_type": "stream", "name": "stderr", "text": text[150:].splitlines(True)},
    ]
    cells = [{"cell_type": "markdown", "source": [logs.conv()]}, {"outputs": outputs}]
    return json.dumps({"cells": cells, "nbformat": 4}, **options)


@pytest.mark.parametrize("indent", [None, 1])
def test_a_notebook_gives_what_its_cells_printed_and_not_what_they_quote(indent):
    assert fields(parse(notebook(indent=indent))) == EVERY_KIND


def test_part_of_a_notebook_is_read_line_by_line():
    lines = json.dumps({"cells": [{"text": every_kind().splitlines(True)}]}, indent=1)
    assert fields(parse(lines[:-12])) == EVERY_KIND


@pytest.mark.parametrize("wrappers", [(), ("docker",), ("ray", "ci")])
def test_alarms_deep_in_a_long_log_have_their_line_numbers(wrappers):
    text = logs.wrapped((noise(90_000) + every_kind()) * 4, *wrappers)
    found = parse(text)
    assert fields(found) == EVERY_KIND * 4
    lines = text.split("\n")
    assert all("alarm.cc:73]" in lines[alarm.log_line - 1] for alarm in found)


@pytest.mark.parametrize("body", [logs.conv(), logs.fold(), logs.banner(), "Linking is slow."])
def test_the_scan_finds_a_lone_wrapped_alarm_at_any_alignment(body):
    for width in range(30, 110, 3):
        text = (
            "x" * width + "\n" + ("y" * 999 + "\n") * 70 + logs.hard_wrap(logs.start(body), width)
        )
        assert len(parse(text)) == 1, width


class Trickle(io.BytesIO):
    def __init__(self, data, size):
        super().__init__(data)
        self.size = size

    def read(self, size=-1):
        return super().read(self.size)


@pytest.mark.parametrize("size", [61, 1000, 4099])
def test_the_size_of_blocks_changes_nothing(size):
    data = (noise(70_000) + (noise(9000) + every_kind()) * 3).replace("\n", "\r\n").encode()
    assert parse(Trickle(data, size)) == parse(data)
    assert fields(parse(data)) == EVERY_KIND * 3


def test_a_log_of_nothing_but_alarms_loses_none_between_blocks():
    assert fields(parse(every_kind() * 500)) == EVERY_KIND * 500


def test_hundreds_of_ranks_at_once_deep_in_a_log():
    lines = logs.pair(logs.fold(logs.FOLD_HLO), "2s").splitlines()
    text = noise(100_000) + "".join(f"{rank:3}: {line}\n" for line in lines for rank in range(600))
    assert fields(parse(text)) == [logs.expect("constant_folding", 2, **logs.FOLD)] * 600


@pytest.mark.parametrize("body", [logs.conv(), logs.fold()])
def test_a_long_wrapped_instruction_deep_in_a_log(body):
    text = logs.hard_wrap(logs.pair(body.replace("jit(", "scope/" * 400 + "jit("), "2s"), 80)
    assert fields(parse(noise(70_000) + text + noise(9000))) == fields(parse(text))


def test_memory_does_not_grow_with_the_log(tmp_path):
    path = tmp_path / "long.log.gz"
    path.write_bytes(
        gzip.compress(noise(10**6).encode()) * 60 + gzip.compress(every_kind().encode())
    )
    tracemalloc.start()
    try:
        assert fields(parse(path)) == EVERY_KIND
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()


def test_a_progress_bar_that_never_ends_its_line_is_not_a_long_line():
    bars = " 10%|#         | 1/10 [00:01<00:09]\r" * (scanning.MAX_LINE_BYTES // 30)
    assert fields(parse(logs.start(logs.conv()) + bars + every_kind()))[2:] == EVERY_KIND[1:]


def test_an_endless_line_is_refused_with_its_number():
    class Endless:
        first = b"one\ntwo\n"

        def read(self, size):
            block, self.first = self.first + b"x" * size, b""
            return block

    with pytest.raises(InputError, match="line 3: this line is over the limit of 8 MB"):
        parse(Endless())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (random.Random(0).randbytes(5000), "binary file"),
        (bytes(5000), "binary file"),
        (b"PK\x03\x04 an archive", "binary file"),
        (gzip.compress(random.Random(0).randbytes(5000)), "binary file"),
        (gzip.compress(every_kind().encode())[:-20], "unfinished gzip"),
    ],
    ids=["random", "zeros", "zip", "gzipped random", "cut gzip"],
)
def test_what_is_not_text_is_refused(data, message):
    with pytest.raises(InputError, match=message):
        parse(data)


def test_a_file_name_is_not_mistaken_for_a_log_with_no_alarms(tmp_path):
    (path := tmp_path / "train.log").write_text(every_kind())
    with pytest.raises(InputError, match=r"parse\(Path\("):
        parse(str(path))
