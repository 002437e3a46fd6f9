"""A node's copy imports what the caller would, with its data and variables, or the node says what differs."""

import base64
import json
import os
import py_compile
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from amldask import connect
from amldask.jobs.private import _launcher
from amldask.software import project_files
from tests.needs import need
from tests.standin.nodes import disks_allowed
from tests.support import write
from tests.test_here import SITE, Environment

PACK = """
import json, pathlib
from amldask.software.copy.archive import Contents
from amldask.software.copy import copying
contents, said = Contents(), []
archive = copying.saved(contents, pathlib.Path("..").absolute(), said.append)
print(json.dumps({"archive": archive, "said": " ".join(said), "summary": contents.summary}))
"""
#: What a launcher does with a copy before it starts workers. A new process then runs the test's program.
BOOT = """
import sys; sys.path[:] = filter(None, sys.path)
import base64, io, json, os, subprocess, zipfile
launcher = zipfile.ZipFile(io.BytesIO(base64.b64decode(os.environ["LAUNCHER"])))
exec(launcher.read("__main__.py"), {"__name__": "test"})
archive = sys.modules["amldask_node.archive"]
if archive.VARIABLE not in os.environ:
    archive.enter(json.loads(os.environ["ARCHIVE"]), os.environ["DISK"], os.environ["GIVEN"].split())
exec(os.environ["DAMAGE"], {"top": os.environ[archive.VARIABLE], "os": os})
archive.check()
subprocess.run([sys.executable, "-c", os.environ["PROGRAM"]], check=True)
"""
FINDER = """
import sys
from importlib.util import spec_from_file_location
MAPPING = {"hooked": %r}
SETTINGS = {"log_folder": __import__("os").path.abspath("logs")}
class Finder:
    @staticmethod
    def find_spec(name, *_):
        return spec_from_file_location(name, MAPPING[name] + "/__init__.py") if name in MAPPING else None
sys.meta_path.append(Finder)
"""
SCRIPT = '"""A script."""\nfrom __future__ import annotations\nimport sys\nprint(sys.prefix, *sys.argv[1:])\n'


class Copy:
    """An environment's archive, and nodes without a cluster. The caller's paths exist, so all of it moves."""

    def __init__(self, here, first=""):
        self.here = here
        packed = json.loads(here.run("python", "-c", first + PACK).stdout)
        self.archive = packed["archive"]
        self.said = packed["said"]
        self.summary = packed["summary"]

    def node(self, program="print(0)", variables=None, given="", damage=""):

        variables = {
            "PATH": "/usr/bin:/bin",
            "PYTHONPATH": os.environ["PYTHONPATH"],
            "GUARD_LOG": os.environ["GUARD_LOG"],
            "AMLDASK_NODE_SPEC": "{}",
            "AMLDASK_NODE_ARCHIVE": self.archive["path"],
            "LAUNCHER": base64.b64encode(_launcher(False)).decode(),
            "ARCHIVE": json.dumps(self.archive),
            "DISK": os.path.abspath("../the disk"),
            "GIVEN": given,
            "DAMAGE": damage,
            "PROGRAM": program,
            **(variables or {}),
        }
        command = [sys.executable, "-c", BOOT]
        return subprocess.run(command, env=variables, cwd="..", capture_output=True, text=True, timeout=300)

    def answer(self, program, **options):
        done = self.node(program, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout.splitlines()[-1])


def on_path(here, *entries):
    here.variables["PYTHONPATH"] = os.pathsep.join([*map(str, entries), os.environ["PYTHONPATH"]])


def git(*words):
    need(shutil.which("git"), "git is not installed")
    subprocess.run(["git", *words], check=True, capture_output=True)


def edit_unseen(path, text):
    """An edit that keeps the file's size and time, after which its bytecode still passes for current."""
    py_compile.compile(path, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    before = os.stat(path)
    Path(path).write_text(text)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def scripts(here, name):
    """A console script in each form that installers write."""
    python = here.prefix / "bin/python"
    starts = {
        "plain": f"#!{python}\n{SCRIPT}",
        "option": f"#!{python} -E\n# coding: latin-1\n{SCRIPT}",
        "pip": f"#!/bin/sh\n'''exec' {python} \"$0\" \"$@\"\n' '''\n" + SCRIPT.split("\n", 2)[2],
        "uv": f"#!/bin/sh\n'''exec' '{python}' \"$0\" \"$@\"\n' '''\n" + SCRIPT.split("\n", 2)[2],
    }
    for form, text in starts.items():
        write(here.prefix / f"bin/{name}-{form}", text).chmod(0o755)
    return [f"{name}-{form}" for form in starts]


def activate(here):
    """Gives the environment conda's three sources of variables, and the shell what they set."""
    declared = {"MODE": "fast", "API_TOKEN": "hunter2", "MIRROR": "https://me:hunter2@example.org"}
    write(here.prefix / "conda-meta/state", json.dumps({"env_vars": declared | {"GONE": "***unset***"}}))
    write(here.prefix / "etc/conda/env_vars.d/grid.json", '{"GRID": "fine", "CHOSEN": "default"}')
    write(here.prefix / "share/proj/proj.db", "")
    lines = (
        'export NETWORK="${NETWORK:-ON}" PROJ_DATA="$CONDA_PREFIX/share/proj" SSL_CERT_DIR="$CONDA_PREFIX"'
    )
    write(here.prefix / "etc/conda/activate.d/proj.sh", lines)
    here.variables |= declared | {"GRID": "fine", "CHOSEN": "mine", "NETWORK": "ON"}
    here.variables |= {"PROJ_DATA": f"{here.prefix}/share/proj", "SSL_CERT_DIR": str(here.prefix)}
    here.variables |= {"CONDA_PREFIX": str(here.prefix), "OTHER": f"{here.prefix}/lib", "GONE": "shell"}


def test_a_node_imports_from_every_place_that_the_caller_does_in_the_same_order():
    here = Environment()
    names = ["absolute", "relative", "zipped", "inside", "inserted", "user", "by_line", "in_zip", "hooked"]
    for name in names[:6]:
        write(here.site / f"{name}.py", "WHO = 'installed'")
    write("first/absolute.py", "WHO = 'first'")
    write("second/absolute.py", "WHO = 'second'")
    write("second/relative.py", "WHO = 'second'")
    write("target/inserted.py", "WHO = 'target'")
    write("target/inserted.libs/cacert.pem", "")
    write("target/inserted-1.dist-info/RECORD", "inserted.libs/cacert.pem,,\n")
    for name, member in (("a.zip", "zipped.py"), ("b.zip", "lib/inside.py"), ("c.egg", "in_zip.py")):
        with zipfile.ZipFile(name, "w") as file:
            file.writestr(member, f"WHO = '{name}'")
    write(Path.home() / ".local" / SITE / "only_user.py", "WHO = 'user'")
    write(Path.home() / ".local" / SITE / "user.pth", os.path.abspath("c.egg"))
    write("other/site-packages/by_line.py", "WHO = 'other'")
    write(
        here.site / "overlay.pth", f"import site; site.addsitedir({os.path.abspath('other/site-packages')!r})"
    )
    write("elsewhere/source/__init__.py", "WHO = 'hook'")
    write(here.site / "finder.py", FINDER % os.path.abspath("elsewhere/source"))
    write(here.site / "finder.pth", "import finder")
    write("later/logs/private.log", "")
    config = (here.prefix / "pyvenv.cfg").read_text()
    (here.prefix / "pyvenv.cfg").unlink()  # It is a link to that of other tests.
    write(here.prefix / "pyvenv.cfg", config.replace("packages = false", "packages = true"))
    # Only the user's site is wanted of what that turns on, since the base's packages may be many.
    write(here.site / "base.pth", "import site, sys; site.PREFIXES[:] = [sys.prefix]")
    on_path(here, os.path.abspath("first"), "second", "absent", "a.zip", "b.zip/lib")
    first = "import os, sys; sys.path.insert(0, os.path.abspath('target')); os.chdir('later')\n"
    program = f"import json; print(json.dumps([__import__(name).WHO for name in {[*names, 'only_user']}]))"
    wanted = ["first", "second", "a.zip", "b.zip", "target", "installed", "other", "c.egg", "hook", "user"]
    assert json.loads(here.run("python", "-c", first + program).stdout) == wanted

    copy = Copy(here, first)

    assert copy.answer(program) == wanted
    assert os.path.abspath("target/inserted.libs/cacert.pem") in copy.summary["files"]
    assert os.path.abspath("later/logs/private.log") not in copy.summary["files"]


def test_of_a_project_or_a_home_only_modules_and_their_data_travel():
    here = Environment()
    os.chdir(Path.home())
    travel = ["tool.py", "notes/plot.py"]
    stay = [".bash_history", "taxes.csv", "notes/diary.txt", ".config/gh/hosts.py"]
    travel += ["lib/flat.py", "lib/flat.csv", "lib/space/part.py", "lib/space/tables/a.csv"]
    stay += ["lib/results/run.csv", "lib/weights.bin"]
    travel += [f"top/{name}" for name in ("pkg/__init__.py", "pkg/made.csv", "pkg/out/b.csv", "forms/a.html")]
    stay += [
        f"top/{name}" for name in ("pkg/private.csv", "pkg/id.key", "pkg/local.py", "data/c.txt", "d.csv")
    ]
    for name in travel + stay:
        write(name, "")
    os.truncate("lib/weights.bin", 2**40)
    write("top/pyproject.toml", "")
    write("top/pkg/__init__.py", "FORMS = __file__ + '/../../forms'")
    write("top/.gitignore", "*.csv\nout/\nlocal.py")
    write("top/pkg/.amlignore", "private.csv")
    on_path(here, Path.home(), "lib", "top")

    copy = Copy(here)

    copied = [os.path.relpath(path) for path in copy.summary["files"] if path.startswith(f"{Path.home()}/")]
    assert sorted(copied) == sorted([*travel, "top/pkg/.amlignore"])
    for name in ("pkg/made.csv", "pkg/id.key", "pkg/local.py", "lib/weights.bin"):
        assert name in copy.said
    on_path(here, "/")
    assert "PYTHONPATH names /" in here.run("python", "-c", PACK, code=1).stderr


@pytest.mark.parametrize("kind", ["plain", "version 4", "split", "sha256", "worktree"])
def test_files_that_git_tracks_travel_whatever_it_ignores(kind, monkeypatch):
    tracked = ["pkg/a.csv", "pkg/build/deep/b.txt", "pkg/" + "long" * 50 + ".csv", "pkg/z.csv"]
    git("init", "--object-format", "sha256" if kind == "sha256" else "sha1", "main")
    os.chdir("main")
    if kind == "worktree":
        git("-c", "user.name=a", "-c", "user.email=a@b", "commit", "--allow-empty", "--message", "a")
        git("worktree", "add", "../second")
        os.chdir("../second")
    for name in (*tracked, "pkg/kept/c.csv", "pkg/.env"):
        write(name, "")
    write(".gitignore", "*.csv\nbuild/\n!untracked.txt")
    write("pkg/kept/.amlignore", "*")
    git("add", "--force", "pkg")
    git("add", "--force", "--intent-to-add", write("pkg/intended.csv", ""))
    git("update-index", *{"version 4": ["--index-version", "4"], "split": ["--split-index"]}.get(kind, []))
    write("pkg/untracked.csv", "")
    write("pkg/build/untracked.txt", "")
    monkeypatch.setenv("PATH", "")

    assert sorted(map(str, project_files.files(Path("pkg")))) == sorted([*tracked, "pkg/intended.csv"])


def test_a_moved_copy_has_its_variables_scripts_and_edits_and_no_secret():
    here = Environment()
    activate(here)
    commands = scripts(here, "tool")
    here.editable("src")
    for path in ("src/own.py", here.site / "patched.py"):
        edit_unseen(write(path, "VALUE = 1"), "VALUE = 2")
    program = f"""if True:
        import json, os, subprocess, sys, own, patched
        said = [subprocess.check_output([name, "a b"], text=True) for name in {commands}]
        print(json.dumps([sys.prefix, dict(os.environ), said, own.VALUE, patched.VALUE]))
    """

    copy = Copy(here)
    prefix, variables, said, *values = copy.answer(program, variables={"GRID": "given"}, given="GRID")

    assert prefix != str(here.prefix) and said == [f"{prefix} a b\n"] * 4
    assert values == [2, 2]
    wanted = {"MODE": "fast", "GRID": "given", "CHOSEN": "mine", "NETWORK": "ON", "SSL_CERT_DIR": prefix}
    assert variables.items() >= (wanted | {"PROJ_DATA": f"{prefix}/share/proj"}).items()
    assert variables.keys().isdisjoint(["API_TOKEN", "MIRROR", "OTHER", "GONE"])
    assert "API_TOKEN, MIRROR" in copy.said
    assert "hunter2" not in copy.said + json.dumps(copy.summary) and "fast" not in json.dumps(copy.archive)
    unpacked = [path for path in Path(prefix).rglob("*") if path.is_file()]
    assert not any(
        b"hunter2" in path.read_bytes() for path in [*unpacked, *Path("../the disk").glob("*/*.json")]
    )
    write(here.prefix / "etc/conda/activate.d/z.sh", "exit 1")
    assert "ends the shell" in here.run("python", "-c", PACK, code=1).stderr


def test_a_node_names_each_difference_and_its_fix():
    here = Environment()
    for name in ("shadowed.py", "space/part.py", "pkg/__init__.py", "pkg/lost.csv", "older.py"):
        write(here.site / name, "# 1")
    for name in ("image/shadowed.py", "image/space/part.py", "image/extra.py", "lib/older.py", "lib/mine.py"):
        write(name, "")
    write("lib/.amlignore", "older.py\nmine.py")
    on_path(here, "lib")
    damage = f"os.remove(top + '{here.site}/pkg/lost.csv')\n"
    damage += f"with open(top + '{here.site}/shadowed.py', 'w') as file: file.write('# 2')"
    image = {"PYTHONPATH": f"{os.path.abspath('image')}:{os.environ['PYTHONPATH']}"}

    done = Copy(here).node(variables=image, damage=damage)

    assert done.returncode == 1
    assert [line.strip() for line in done.stderr.replace(os.getcwd(), "").splitlines()[-8:-3]] == [
        f"older is /lib/older.py for you, and /env/{SITE}/older.py on the node",
        f"shadowed is /env/{SITE}/shadowed.py for you, and /image/shadowed.py on the node",
        f"space is /env/{SITE}/space for you, and /image/space/part.py on the node",
        f"/env/{SITE}/pkg/lost.csv is missing on the node",
        f"/env/{SITE}/shadowed.py has other content on the node",
    ]
    assert ".amlignore" in done.stderr and "off the nodes' PYTHONPATH" in done.stderr


def test_an_overlay_takes_along_the_environment_that_it_extends():
    """As `uv run --with` lays it out."""
    here = Environment()
    write(here.site / "below.py", "")
    (command, *_) = scripts(here, "tool")
    here.run("python", "-m", "venv", "--without-pip", overlay := Path("overlay").absolute())
    write(overlay / SITE / "overlay.pth", f"import site; site.addsitedir({str(here.site)!r})")
    here.variables["PATH"] = f"{overlay}/bin:{here.variables['PATH']}"
    program = f"""if True:
        import below, json, subprocess
        print(json.dumps([below.__file__, subprocess.check_output({command!r}, text=True).strip()]))
    """

    file, prefix = Copy(here).answer(program)

    assert file == f"{prefix}/{SITE}/below.py" and prefix != str(here.prefix)


def test_a_pool_keeps_to_the_caller_through_sync_and_fails_once_where_it_cannot(azure):
    need(disks_allowed(), "this user may not make a mount namespace")
    here = Environment("distributed")
    activate(here)
    write(here.site / "tiny.py", "VERSION = 1")
    py_compile.compile(write("newer/tiny.py", "VERSION = 2"))
    on_path(here, "newer")
    # The prologue takes the environment's path, so the copy has to move.
    write("amldask.yaml", f"environment: here\nnworkers: 1\nprologue: ['mkdir -p {here.prefix}']")

    def state(command=None):
        from importlib.util import find_spec

        import tiny

        said = command and subprocess.check_output(command, text=True).strip()
        return tiny.VERSION, os.environ.get("NETWORK"), bool(find_spec("added")), said == sys.prefix

    here.amldask("pool-up")
    (job,) = azure.jobs.values()
    assert "hunter2" not in json.dumps(job.definition) + job.log()
    with connect() as client:
        assert client.submit(state).result() == (2, "ON", False, False)

        edit_unseen("newer/tiny.py", "VERSION = 3")
        (command, *_) = scripts(here, "late")
        write("src/added.py", "")
        here.editable("src")
        here.amldask("sync")
        here.amldask("pool-up", "--nodes", 2)
        assert list(client.run(state, command).values()) == [(3, "ON", True, True)] * 2

    write("amldask.yaml", "environment: here\nnworkers: 1\nprologue: ['mkdir /own; touch /own/toolz.py']")
    shadow = f"PYTHONPATH=/own:{os.environ['PYTHONPATH']}"
    said = here.amldask("pool-up", "--pool", "big", "--env", shadow, code=1).stderr
    assert "toolz/__init__.py for you, and /own/toolz.py on the node" in said
    assert [job.cluster for job in azure.jobs.values()].count("big") == 1
