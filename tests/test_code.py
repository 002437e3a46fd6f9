"""The user's own modules are importable everywhere, and nothing else of theirs travels."""

import os
import re
import sys
from pathlib import Path

import pytest

from amldask import AmlDaskError, connect
from amldask.software.code import bundling
from tests.support import until, write


def create(*paths):
    for path in paths:
        write(path, "")


def names(*bundles):
    return sorted(name for bundle in bundles for name in bundle["files"])


def packed(folder):
    return names(bundling.pack_folder(Path(folder)))


def test_a_package_reaches_the_scheduler_and_early_late_and_restarted_workers(azure, task, monkeypatch):
    create("project/science/__init__.py", "project/science/models/__init__.py", "project/obsolete.py")
    write("project/science/models/factor.txt", "6")
    write("project/src/in_src.py", "")
    write("project/tool.sh", "#!/bin/sh").chmod(0o755)
    model = """
        from pathlib import Path
        FACTOR = int(Path(__file__).with_name("factor.txt").read_text())
        def scaled(x):
            return x * FACTOR
    """
    write("project/science/models/linear.py", model)

    def state():
        from importlib.util import find_spec

        import in_src
        from science.models import linear

        runnable = os.access(Path(in_src.__file__).parent.parent / "tool.sh", os.X_OK)
        return linear.scaled(7), bool(find_spec("obsolete")), runnable

    def everywhere(client):
        return [client.run_on_scheduler(state), *client.run(state).values()]

    assert "Sent 7 files" in task("pool-up", "--nworkers", 1, "--code", "project").stderr
    os.rename("project", "hidden")  # Only this process can see the folder from here on.
    task("pool-up", "--nodes", 2)
    with connect() as client:
        assert everywhere(client) == [(42, True, True)] * 3
        client.restart()
        assert everywhere(client) == [(42, True, True)] * 3
        with monkeypatch.context() as patch:
            patch.syspath_prepend("hidden")
            from science.models.linear import scaled

            assert client.gather(client.map(scaled, [1, 2])) == [6, 12]
        for name in [name for name in sys.modules if name.partition(".")[0] == "science"]:
            del sys.modules[name]

        os.rename("hidden", "project")
        os.remove("project/obsolete.py")
        write("project/science/models/factor.txt", "7")
        task("scheduler-up", "--code", "project")
        assert everywhere(client) == [(49, False, True)] * 3
        copy = Path(client.run_on_scheduler(lambda: sys.modules["in_src"].__file__))
    assert len(azure.jobs) == 2 and copy.exists()
    task("down")
    until(lambda: not copy.exists())


def test_secrets_environments_and_caches_stay_behind():
    kept = ["env/tasks.py", "environment.py", "main.py"]
    never = [
        ".git/config",
        ".env",
        "app/.env.production",
        "app/local.env",
        "__pycache__/a.pyc",
        ".mypy_cache/a",
    ]
    create(
        *kept, *never, "any-name/pyvenv.cfg", "any-name/lib/a.py", "conda/conda-meta/history", "conda/a.py"
    )
    write(".gitignore", "!.env\n.gitignore")
    assert packed(".") == kept


def test_ignore_files_work_as_in_git_and_amlignore_replaces_gitignore():
    create(
        ".git/HEAD",
        *(
            f"src/{name}"
            for name in ["a.py", "a.log", "keep.log", "data/x.csv", "sub/data", "sub/b.tmp", "top"]
        ),
    )
    create("src/sub/top")
    Path(".gitignore").write_bytes(b"\xef\xbb\xbf*.log\r\n!keep.log\r\ndata/\r\n.*ignore\r\n")
    write("src/.gitignore", "/top")
    write("src/sub/.gitignore", "*.tmp")
    assert packed("src") == ["a.py", "keep.log", "sub/data", "sub/top"]

    write("src/.amlignore", "sub/")
    assert packed("src") == ["a.py", "keep.log", "top"]
    assert packed("src/data") == ["x.csv"]


def test_a_package_folder_is_importable_by_its_name_and_links_are_followed_once():
    create("science/__init__.py", "common/tools.py")
    os.symlink("../common", "science/linked")
    os.symlink(".", "science/loop")
    os.symlink("absent", "science/broken")
    os.mkfifo("science/pipe")
    os.utime("science/__init__.py", (0, 0))
    assert packed("science") == ["science/__init__.py", "science/linked/tools.py"]


def test_too_much_is_refused_with_the_largest_files_before_anything_starts(azure, task):
    create("project/a.py", "project/data/big.nc", "project/model.bin")
    os.truncate("project/data/big.nc", 2**40)
    os.truncate("project/model.bin", 15 * 2**20)

    said = task("pool-up", "--code", "project", code=1).stderr

    assert re.search(r"limit of 20 MiB.*data/big.nc \(1024 GiB\), model.bin \(15 MiB\).*\.amlignore", said)
    assert not azure.jobs and task.json("status")["sessions"] == []
    write("project/.amlignore", "data/")
    assert "model.bin" in packed("project")


def test_other_folders_that_cannot_be_sent(monkeypatch):
    os.mkdir("project")
    with pytest.raises(AmlDaskError, match="is empty, or all of it is ignored"):
        packed("project")
    create("project/a.py", "project/b.py", os.fsdecode(b"project/caf\xe9.py"))
    with pytest.raises(AmlDaskError, match="is not UTF-8. Rename"):
        packed("project")
    os.rename(b"project/caf\xe9.py", "project/cafe.py")
    monkeypatch.setattr(bundling, "MAX_FILES", 2)
    with pytest.raises(AmlDaskError, match="and 2 files"):
        packed("project")


def test_a_script_takes_along_what_it_imports_and_nothing_else():
    script = """
        import os, first, both, data
        from package.inner import thing
        def later():
            import importlib, spaced.module
            importlib.import_module("by_name")
    """
    write("first.py", "import second")
    write("second.py", "import first")
    write("package/__init__.py", "from . import inner")
    write("package/inner.py", "this is not Python")
    needed = ["both/__init__.py", "by_name.py", "package/table.csv", "spaced/module.py"]
    create(*needed, "both.py", "unused.py", "data/large.csv", "package/.env")

    found = names(*bundling.pack_imports(write("main.py", script)))

    assert found == sorted([*needed, "first.py", "second.py", "package/__init__.py", "package/inner.py"])
    assert bundling.pack_imports(write("alone.py", "import os")) == []


def test_a_checkout_of_amldask_or_dask_beside_a_script_is_not_the_users_code():
    create("amldask/__init__.py", "dask/__init__.py", "mine.py")
    script = write("main.py", "import amldask, dask.array, mine")

    assert names(*bundling.pack_imports(script)) == ["mine.py"]
    assert list(bundling.imported_files(script)) == ["mine.py"]
