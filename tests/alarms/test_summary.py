import gzip
import io
import json

import pytest

from perflab.alarms import parse, summarize
from perflab.cli import main
from tests.alarms import logs
from tests.alarms.logs import banner, conv, every_kind, fold, pair, start


def test_repeats_are_grouped_and_ranked_by_time():
    renumbered = conv(algorithm="eng3{}").replace("conv.7", "conv.12")
    text = pair(fold(), "3s") + pair(conv(), "2s") + pair(renumbered, "2s") + start(banner())
    summary = summarize(parse(text))
    assert [(group.kind, len(group.alarms), group.seconds) for group in summary.groups] == [
        ("slow_compile", 1, 120),
        ("conv_autotune", 2, 4),
        ("constant_folding", 1, 3),
    ]
    for words in ("over 120 s", "lower bounds", "layers.py:41", "lax.scan", "as arguments"):
        assert words in repr(summary)


def test_the_instruction_is_decoded():
    text = repr(summarize(parse(start(conv()))))
    assert "f32[8,16,64,64], f32[64,16,5,5]" in text
    assert "size=5x5 stride=2x2" in text
    assert f"{2 * 8 * 64 * 30 * 30 * 16 * 25 / 1e6:.0f} MFLOP" in text
    assert "stands in for" not in text


def test_a_large_window_gets_its_own_advice_and_missing_shapes_a_lower_bound():
    hlo = (
        "%c.1 = (f32[4,1024,10]{2,1,0}, u8[0]{0}) custom-call(%a, %b), window={size=1024}, "
        'dim_labels=bf0_oi0->bf0, custom_call_target="__cudnn$convForward"'
    )
    text = repr(summarize(parse(start(conv(hlo)))))
    assert "stands in for" in text
    assert "at least 83.9 MFLOP" in text


def test_a_debug_build_is_not_told_to_use_scan():
    text = repr(summarize(parse("Slow compile?  XLA was built without compiler optimizations")))
    assert "-c opt" in text
    assert "scan" not in text


def test_a_logs_text_stays_text():
    summary = summarize(parse(start("<img src=x onerror=f()> [a](b \x1bc /home/ada/x \u202e")))
    assert "<img" not in summary._repr_html_()
    assert "\x1b" not in repr(summary)
    assert "ada" not in summary.to_markdown()
    assert "Warning, line 1: Its wording is not known." in repr(summary)


def test_the_command_reads_files_and_standard_input_each_on_its_own(tmp_path, capsys, monkeypatch):
    (first := tmp_path / "a.log").write_text(start(conv()))
    (second := tmp_path / "b.gz").write_bytes(gzip.compress(logs.completion(conv(), "2s").encode()))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(every_kind().encode("utf-16"))))
    assert main(["alarms", str(first), str(second), "-", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)["alarms"]
    assert [(a["log"], a["seconds"]) for a in printed[:2]] == [(str(first), None), (str(second), 2)]
    assert [{name: a[name] for name in logs.FIELDS} for a in printed[2:]] == logs.EVERY_KIND


def test_the_command_says_when_there_is_none(tmp_path, capsys):
    (path := tmp_path / "empty.log").touch()
    assert main(["alarms", str(path)]) == 0
    assert "No slow-operation alarms" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "message"), [("gone.log", "no such file"), (".", "is a folder"), ("a.bin", "binary")]
)
def test_the_command_refuses_what_is_no_log(name, message, tmp_path, capsys):
    (tmp_path / "a.bin").write_bytes(bytes(range(256)) * 9)
    assert main(["alarms", str(tmp_path / name)]) == 2
    assert message in capsys.readouterr().err
