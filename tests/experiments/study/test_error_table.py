import pytest

import keras_scaled as ks
from keras_scaled.experiments.study.error_table import ErrorRecord, format_error_csv, read_error_csv

CANONICAL = "network,dataset,error\na,Cats,0.125\na,Dogs,0.3\nb,Cats,0.25\nb,Dogs,\n"


@pytest.fixture
def read_csv(tmp_path):
    def read_csv(text, encoding="utf-8"):
        (tmp_path / "errors.csv").write_bytes(text.encode(encoding))
        return read_error_csv(tmp_path / "errors.csv")

    return read_csv


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CANONICAL.replace("\n", "\r\n"),
        CANONICAL.replace("\n", "\r"),
        CANONICAL.replace(",", ";").replace(".", ","),
        "sep=;\n" + CANONICAL.replace(",", ";"),
        CANONICAL.replace(",", "\t"),
        "Errors, by run\nDate;2027\n\n" + CANONICAL.replace(",", ";"),
        "\n,,\n" + CANONICAL.replace("\n", ",,\n\n,,\n"),
        " Network , DATA SET , Error\na,Cats,0.125\nA,Dogs,.3\nb,CATS,2.5E-01\nB,dogs,#N/A\n",
        'network,dataset,error\na,Cats,"12,5 %"\na,Dogs,30%\nb,Cats,0.25\nb,Dogs,failed\n',
        "Model,Dataset,Accuracy (%)\na,Cats,87.5\na,Dogs,70\nb,Cats,75\nb,Dogs\n",
        "Model,Params (M),GFLOPs,Cats,Dogs\na,25.6,4,12.5,30\nb,5,1,25\nAverage,,,18,30\n",
        "network;Cats;Dogs\na;12,5;30\nb;25;\n",
        "network,Cats,Dogs\t\na,0.125,0.3\t\nb,0.25\n",
        "```csv\nnetwork,Cats,Dogs\na,0.125,0.3\nb,0.25,\n```\n",
        ",Cats (%),Dogs,MACs\na,12.5,0.3,1e6\nb,25,NaN,2e6\n",
    ],
)
def test_spreadsheet_variants_parse_like_canonical_csv(read_csv, text):
    rows = [("a", "Cats", 0.125), ("a", "Dogs", 0.3), ("b", "Cats", 0.25), ("b", "Dogs", None)]
    assert read_csv(text) == read_csv(CANONICAL) == [ErrorRecord(*row) for row in rows]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "column names"),
        (CANONICAL.replace(".", ","), "decimal commas"),
        (CANONICAL + "A,cats,0.2\n", "lines 2 and 6"),
        (CANONICAL.replace("0.3", "30"), "fraction or a percentage"),
        (CANONICAL.replace("0.3", "130%"), "more than 100%"),
        (CANONICAL.replace("0.3", "-0.3"), "line 3"),
        (CANONICAL.replace("error", "score"), "needs the columns"),
        (CANONICAL.replace(",", " "), "needs the columns"),
        ("network,Cats acc,Dogs acc\na,0.9,0.8", "looks like accuracy"),
        ("network,Cats top-1\na,76.1", "looks like accuracy"),
        ("network,Cats,cats\na,0.9,0.8", "two columns"),
        ("network,Cats,depth1\na,0.9,2", "no width1"),
    ],
)
def test_ambiguous_csv_raises_with_cause(read_csv, text, message):
    with pytest.raises(ks.InputError, match=message):
        read_csv(text)


@pytest.mark.parametrize(
    ("row", "classes"),
    [("0.5;10.000", 10), ("0.5;1,000", 1000), ("0,5;1.000", 1000), ("0,5;10,000", 10)],
)
def test_integers_follow_decimal_separator(read_csv, row, classes):
    assert read_csv(f"network;dataset;error;classes\na;b;{row}")[0].classes == classes


@pytest.mark.parametrize(
    ("separator", "name"), [(",", "Food; raw"), (";", "Food, raw, cut, or not")]
)
def test_name_may_contain_other_separator(read_csv, separator, name):
    assert read_csv(f"network{separator}{name}\na{separator}0.5\n") == [ErrorRecord("a", name, 0.5)]


def test_non_utf8_encoding_raises(read_csv):
    with pytest.raises(ks.InputError, match="UTF-8"):
        read_csv(CANONICAL, "utf-16")


def test_csv_round_trips_and_escapes_formulas(read_csv):
    stages = ks.sample_anynet(1)[0]
    names = ("=1+1", "a;b,c", "'-x", "猫")
    records = [ErrorRecord("net1", name, 0.1, 3, 10, stages) for name in names]
    text = format_error_csv(records)
    assert ",=1+1" not in text
    assert read_csv(text) == records
