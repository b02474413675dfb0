"""Installs the project as users do, into new environments, and follows the README.

It needs git and a package index, so pytest takes this file only when it is named.
"""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tomllib
import venv
import zipfile

import numpy as np
import pytest

from .pages import README, ROOT, fences, table_rows

pytestmark = pytest.mark.timeout(1200)
CORE = "asyncio_tensors/_native/libcore.so"
WITH_AWAIT = """
import ast, asyncio, pathlib, sys
text = pathlib.Path(sys.argv[1]).read_text("utf-8")
asyncio.run(eval(compile(text, "README.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), {}))
"""


def run(*command, cwd, env=None, fails=False):
    result = subprocess.run(
        command, cwd=cwd, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert (result.returncode != 0) == fails, f"{command}\n{result.stdout}"
    return result.stdout


def without_compiler(folder):
    """Variables under which the only programs are a shell, git and uname."""
    folder.mkdir()
    for program in ("sh", "git", "uname"):
        (folder / program).symlink_to(shutil.which(program))
    return {**os.environ, "CC": "", "PATH": str(folder)}


def new_shell(folder, cwd, variables=os.environ):
    """A function that runs a command line in `cwd`, with a new environment activated."""
    venv.create(folder, with_pip=True, symlinks=True)
    env = {name: value for name, value in variables.items() if not name.startswith("PYTHON")}
    outside = [path for path in os.get_exec_path(env) if not path.startswith(sys.prefix + os.sep)]
    env.update(VIRTUAL_ENV=str(folder), PATH=os.pathsep.join([str(folder / "bin"), *outside]))
    return lambda line, fails=False: run("sh", "-ec", line, cwd=cwd, env=env, fails=fails)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A repository of its own, with what is in the working tree now."""
    folder = tmp_path_factory.mktemp("repository")
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    env.update(GIT_CONFIG_GLOBAL=os.devnull, GIT_CONFIG_SYSTEM=os.devnull)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    run(*git, "init", cwd=folder, env=env)
    run(*git, f"--work-tree={ROOT}", "add", "--all", cwd=folder, env=env)
    run(*git, "commit", "-m", "Copy the working tree", cwd=folder, env=env)
    run(*git, "reset", "--hard", cwd=folder, env=env)
    return folder


@pytest.fixture(scope="module")
def built(repository, tmp_path_factory):
    """The sdist, and the wheel that is built from it on a machine with no compiler."""
    folder = tmp_path_factory.mktemp("dist")
    env = without_compiler(folder / "programs")
    output = run(sys.executable, "-m", "build", "--outdir", folder, repository, cwd=folder, env=env)
    assert "ziglang" in output
    (sdist,), (wheel,) = folder.glob("*.tar.gz"), folder.glob("*.whl")
    return sdist, wheel


def test_the_archives_hold_the_right_files(repository, built):
    tracked = set(run("git", "ls-files", "-z", cwd=repository).split("\0")[:-1])
    with tarfile.open(built[0]) as sdist:
        assert {name.partition("/")[2] for name in sdist.getnames()} == tracked | {"PKG-INFO"}
    with zipfile.ZipFile(built[1]) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
    packages = "asyncio_tensors/", "_asyncio_tensors_pytest/"
    sources = {name for name in tracked if name.startswith(packages)}
    assert names == sources | {"asyncio_tensors/py.typed", CORE}


def test_the_wheel_is_for_this_platform_and_any_python(built):
    assert re.search(rf"-py3-none-(linux|macosx)\w*_{platform.machine()}\.whl$", built[1].name)
    with zipfile.ZipFile(built[1]) as wheel:
        sources = [wheel.read(name) for name in wheel.namelist() if name.endswith((".c", ".h"))]
    assert sources
    assert not any(re.search(rb"#\s*include.*Python", source) for source in sources)


def test_installing_on_windows_names_wsl(repository):
    code = (
        "import sys, hatchling.build, hatchling.builders.wheel, subprocess, tempfile;"
        "sys.platform = 'win32'; hatchling.build.get_requires_for_build_wheel()"
    )
    assert "WSL" in run(sys.executable, "-c", code, cwd=repository, fails=True).splitlines()[-1]


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_a_bare_install_needs_no_compiler(origin, repository, request, tmp_path):
    shell = new_shell(tmp_path / "env", tmp_path, without_compiler(tmp_path / "programs"))
    # Older pips want a host in such a requirement.
    wheel, from_git = origin == "wheel", f"asyncio_tensors @ git+file://localhost{repository}"
    what = request.getfixturevalue("built")[1] if wheel else from_git
    shell(f"pip install {shlex.quote(str(what))}")
    shell("pip check")

    np.savez(tmp_path / "weights.npz", w=np.ones((512, 512)), b=np.arange(9))
    (tmp_path / "job.py").write_bytes((ROOT / "examples" / "quickstart.py").read_bytes())
    assert shell("python job.py weights.npz").count("The values on the device are right") == 2
    shell("python -c 'import asyncio_tensors.ingest, asyncio_tensors.testing'")
    for program in ("asyncio-tensors", "python -m asyncio_tensors"):
        assert "convert" in shell(f"{program} --help")

    if wheel:
        save = """python -c 'import asyncio_tensors as at; at.sync.save("x.h5", {"x": 1.0})'"""
        message = shell(save, fails=True).splitlines()[-1]
        shell(re.search(r'pip install( "[^"]+")+', message)[0])
        shell(save)


def test_a_clone_is_built_in_place_and_says_how_to_rebuild(repository, tmp_path):
    clone = tmp_path / "a clone"
    run("git", "clone", repository, clone, cwd=tmp_path)
    shell = new_shell(tmp_path / "env", tmp_path, without_compiler(tmp_path / "programs"))
    shell("pip install -e './a clone'")
    use = "python -c 'import asyncio_tensors'"
    shell(use)
    assert not run("git", "status", "--porcelain", cwd=clone)

    with (clone / CORE).with_name("core.h").open("a") as source:
        source.write("/* changed */\n")
    problem, _, rebuild = shell(use, fails=True).splitlines()[-1].partition("; build it with: ")
    assert problem.endswith("older than its sources")
    assert "pip install ziglang" in shell(rebuild, fails=True)
    shell(f"PATH={shlex.quote(os.environ['PATH'])} {rebuild}")
    shell(use)


def test_the_gpu_command_builds_the_core_in_a_bare_checkout(repository, tmp_path):
    run("git", "clone", repository, "clone", cwd=tmp_path)
    command = [sys.executable, "-m", "benchmarks.gpu", "--dry-run", "large_file"]
    assert "This is a dry run" in run(*command, cwd=tmp_path / "clone")
    assert (tmp_path / "clone" / CORE).exists()


def test_the_readme(repository, tmp_path):
    """Its blocks run in order, in a clone. Only the commands that CI itself runs are left out."""
    run("git", "clone", repository, "clone", cwd=tmp_path)
    shell = new_shell(tmp_path / "env", tmp_path / "clone")
    ci = [line.split() for line in (ROOT / ".ci" / "run").read_text().splitlines()]
    blocks = fences(README)
    assert {language for language, _ in blocks} == {"python", "sh"}
    for language, text in blocks:
        if language == "sh":
            for line in text.strip().splitlines():
                if shlex.split(line, comments=True) not in ci:
                    shell(line)
        elif "def test_" in text:
            (tmp_path / "test_block.py").write_text(text, "utf-8")
            shell("pip install pytest; cd ..; pytest -W error test_block.py")
        else:
            (tmp_path / "block.py").write_text(text, "utf-8")
            shell(f"python -W error -c {shlex.quote(WITH_AWAIT)} ../block.py")


def test_the_installing_page_names_each_extra():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    rows = table_rows(ROOT / "docs/installing.md")
    named = {token.content for row in rows for token in row[0] if token.type == "code_inline"}
    assert named == set(project["optional-dependencies"])
