import json

import pytest

import dsprune
from dsprune.budget.table import read_table
from dsprune.cli import main
from tests.launch import ROOT

EXAMPLE = ROOT / "examples" / "published-trials.csv"


def written(tmp_path, text):
    (path := tmp_path / "trials.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def test_the_command_inverts_the_law_and_draws_it(tmp_path, capsys):
    main(["budget", "--table", str(EXAMPLE), "--tokens", "114B", "--out", str(tmp_path)])
    advice = json.loads((tmp_path / "budget.json").read_text())
    assert advice["c_g"] == pytest.approx((0.0389 / (114 + 0.289)) ** (1 / 0.8), rel=0.02)
    assert advice["interval"][0] < advice["c_g"] < advice["interval"][1]
    assert f"{advice['c_g']:.3g}, with a 90% interval" in capsys.readouterr().out
    assert "<svg" in (tmp_path / "budget.svg").read_text()
    main(["budget", "--table", str(EXAMPLE), "--tokens", "10T"])
    assert "cannot support" in capsys.readouterr().out


@pytest.mark.parametrize(
    "text",
    [
        "c_g,tokens\n0.012,1060000\n",
        "\ufeffOur trials\r\n\r\nNote, Tokens, C_G\r\nfirst, 1.06M, 1.2E-02\r\n,,\r\n",
        'c_g,tokens,reached\n0.012,"1,060,000",TRUE\n',
        "c_g;tokens\n0,012;1,06M\n",
        "c_g,tokens\n0.012,1.06E+06\n",
        "c_g\ttokens\n.012\t1 060 000\n",
        "Note;C G;Tokens\ncafé;0,012;1.060.000\n".encode("cp1252"),
        "cg,tokens\n\uff10\uff0e012,1060000\n",
    ],
)
def test_tables_as_people_save_them(text, tmp_path):
    assert read_table(written(tmp_path, text)) == {None: [(0.012, 1_060_000, True)]}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0.1,5000\n", "needs a header"),
        ("c_g,tokens\n", "has 0 trials"),
        ("c_g,tokens\n0.1,1.06\n", "line 2: tokens cannot be 1.06. Write the whole count"),
        ("c_g;tokens\n0,1;12,460\n", "line 2: tokens cannot be '12,460'"),
        ("c_g,tokens\n0.1,5000\n-1,5000\n", "line 3: c_g cannot be '-1'"),
        ("c_g\ttokens\n1,200\t5000\n", "c_g cannot be '1,200'"),
        pytest.param("c_g,tokens\n" + "\n" * 2**20, "over 1 MiB", id="large"),
        pytest.param("sparsity,c_g,tokens\n" + "".join(f"0.{n}1,1,5000\n" for n in range(101)), "101 spars", id="many"),
        ("c_g,tokens\n0.1m,5000\n", "c_g cannot be '0.1m'"),
        ("c_g,tokens\nnan,5000\n", "c_g cannot be 'nan'"),
        ("c_g,tokens\n0.1\n", "tokens cannot be ''"),
        ("c_g,tokens\n0.1,5,000\n", "more cells"),
        ("c_g,tokens,tokens\n0.1,5000,6000\n", "two columns"),
        ("sparsity,c_g,tokens\n60,0.1,5000\n", "like 0.6 or 60%"),
    ],
)
def test_bad_tables_are_refused_with_the_cause(text, cause, tmp_path):
    with pytest.raises(dsprune.UserError, match=cause):
        read_table(written(tmp_path, text))


def test_each_sparsity_has_its_own_law(tmp_path):
    rows = [f"{share}%,{c_g},{share * 1000 / c_g}\n" for share in (60, 30) for c_g in (0.1, 0.2, 0.5, 1)]
    table = written(tmp_path, "".join(["sparsity,c_g,tokens\n", *rows]))
    assert dsprune.fit_budget(table=table, tokens="1M")["c_g"] == pytest.approx(0.06, rel=0.01)
    assert dsprune.fit_budget(table=table, tokens="1M", sparsity=0.3)["c_g"] == pytest.approx(0.03, rel=0.01)
    with pytest.raises(dsprune.UserError, match="no trials for --sparsity"):
        dsprune.fit_budget(table=table, tokens="1M", sparsity=0.45)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"table": EXAMPLE, "tokens": None}, "--tokens is required"),
        ({"table": EXAMPLE, "trials": 5}, "--trials does not apply"),
        ({}, "Give a MODEL"),
        ({"model": "m", "c_g": [1, 2, 3]}, "from 4 to"),
        ({"model": "m", "method": "l0-dual"}, "has no c_g"),
        ({"model": "m", "digs": {"c_g": 1}}, "digs.c_g does not apply"),
        ({"model": "m", "trial_tokens": "2M"}, "more than the --tokens"),
    ],
)
def test_bad_commands_are_refused(given, cause):
    with pytest.raises(dsprune.UserError, match=cause):
        dsprune.fit_budget(**{"tokens": "1M"} | given)
