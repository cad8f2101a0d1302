"""A wheel and a git URL each install a package whose launcher trains outside the checkout."""

import shutil

import pytest

from tests.support.jobs import REPOSITORY, pretrain, python

pytest.importorskip("megatron")


def pip(*arguments):
    result = python("-m", "pip", *arguments, "--no-deps", "--no-index", "--no-build-isolation")
    assert result.code == 0, result.output


def wheel(folder):
    source = folder / "source"  # a build leaves files behind
    shutil.copytree(REPOSITORY / "megatron_xent", source / "megatron_xent")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, source)
    pip("wheel", source, "--wheel-dir", folder)
    (built,) = folder.glob("*.whl")
    return built


def git_url(folder):
    if not (REPOSITORY / ".git").exists():
        pytest.skip("needs a git checkout")
    return f"git+{REPOSITORY.as_uri()}"


def modules(root):
    return {path.relative_to(root) for path in (root / "megatron_xent").rglob("*.py")}


@pytest.mark.parametrize("source", [wheel, git_url])
@pytest.mark.slow_if("git_url")
def test_the_installed_launcher_trains(tmp_path, source):
    site, job = tmp_path / "site", tmp_path / "job"
    pip("install", source(tmp_path), "--target", site)
    assert (site / "megatron_xent" / "py.typed").exists()
    assert list(site.glob("*.dist-info/licenses/LICENSE"))
    assert source is git_url or modules(site) == modules(REPOSITORY)

    shutil.copytree(REPOSITORY / "scripts", job / "scripts")
    with (site / "megatron_xent" / "__init__.py").open("a") as marked:
        marked.write("print('the installed copy')\n")
    result = pretrain(job, "--fused-lm-head", path=[site], cwd=job)
    assert result.losses[6] < result.losses[1]
    assert "the installed copy" in result.output and "is fused" in result.plugin_lines[0]
