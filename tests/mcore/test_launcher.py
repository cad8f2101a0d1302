"""`python -m megatron_xent script.py`, on scripts that are not Megatron's."""

import pytest

from megatron_xent.__main__ import main
from tests.support.jobs import python


def launch(folder, source, *arguments):
    script = folder / "a script.py"
    script.write_text(source)
    return python("-m", "megatron_xent", script, *arguments)


def test_without_a_flag_the_script_runs_as_it_would_alone(tmp_path):
    (tmp_path / "sibling.py").write_text("")
    source = (
        "import argparse, sibling, sys\n"
        "print(argparse.ArgumentParser().parse_known_args(), sys.argv, sys.path[:2])\n"
        "print(__name__, __file__, 'megatron' in sys.modules)\n"
        "sys.exit(7)\n"
    )
    launched = launch(tmp_path, source, "--lr", "1", "--", "a b")
    assert launched == python(tmp_path / "a script.py", "--lr", "1", "--", "a b")
    assert launched.code == 7


def test_megatron_is_imported_only_when_the_script_parses(tmp_path):
    pytest.importorskip("megatron")
    source = (
        "import argparse, sys\n"
        "assert 'megatron' not in sys.modules\n"
        "print(argparse.ArgumentParser().parse_args().fused_lm_head_budget_mb)\n"
    )
    result = launch(tmp_path, source, "--fused-lm-head", "--fused-lm-head-budget-mb=96")
    assert (result.code, result.output.split()[-1]) == (0, "96"), result.output


def test_a_flag_that_nobody_parsed_is_an_error(tmp_path):
    result = launch(tmp_path, "", "--fused-lm-head")
    assert result.code == 1 and "had no effect" in result.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "script --check is required"),
        (("--check", "train.py"), "--check takes no other arguments, got train.py"),
        (("missing.py",), "no such script: missing.py"),
        (("--fused-lm-head", "train.py"), "goes after the script's name"),
    ],
)
def test_a_wrong_command_is_explained(monkeypatch, capsys, arguments, message):
    monkeypatch.setattr("sys.argv", ["megatron_xent", *arguments])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert message in capsys.readouterr().err
