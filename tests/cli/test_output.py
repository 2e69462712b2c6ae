import pytest

from keras_scaled.cli.output import print_table

NAMES = ["cifar100_subset:classes=10", "cifar100_subset:classes=50", "縦" * 30]
CELL = "-0.61 (-0.83 to -0.24)"


@pytest.mark.parametrize("width", [30, 80])
def test_print_table_does_not_truncate_in_narrow_terminal(width, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", str(width))
    print_table(("data set", *"abcd"), [(name, *[CELL] * 4) for name in NAMES])
    output = capsys.readouterr().out
    assert all(name in output for name in NAMES)
    assert output.count("-0.24)") == 12 > output.count(CELL)


def test_print_table_does_not_wrap_in_pipe(capsys, monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    print_table(("data set", *"abcd"), [(name, *[CELL] * 4) for name in NAMES])
    lines = capsys.readouterr().out.splitlines()[1:]
    assert [(line.split()[0], line.count(CELL)) for line in lines] == [(n, 4) for n in NAMES]
    assert max(map(len, lines)) < 200


def test_print_table_wraps_values_to_fit_long_names(capsys, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)
    print_table(("data set", *"abcd"), [(NAMES[0], *[CELL] * 4)])
    assert max(map(len, capsys.readouterr().out.splitlines()[1:])) <= 80
