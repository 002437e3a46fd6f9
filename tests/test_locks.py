"""Lock files as --pip, and conda files as people publish them."""

import codecs
from importlib import metadata
from pathlib import Path

import pytest

from amldask import AmlDaskError
from amldask.session.builder import choose_stack
from amldask.settings import load_settings
from tests.support import write
from tests.test_header import DASK, job_of, packages, refusal, script

pytestmark = pytest.mark.quick
HOST = "https://files.example.org"
START = 'lock-version = "1.0"\ncreated-by = "test"\n'


def locked(name, version, *tags, more=""):
    wheels = [
        f'{{url = "{HOST}/{name}-{version}-{tag}.whl", hashes = {{sha256 = "0a"}}}}'
        for tag in tags or ["py3-none-any"]
    ]
    return f'[[packages]]\nname = "{name}"\nversion = "{version}"\n{more}\nwheels = [{", ".join(wheels)}]\n'


def lines_of(name, version, tag="py3-none-any"):
    return [f"{name} @ {HOST}/{name}-{version}-{tag}.whl#sha256=0a", f"{name}=={version}"]


LINUX = "cp313-cp313-manylinux_2_17_x86_64"
LOCK = "".join(
    [
        START,
        'requires-python = ">=3.13"\n',
        locked("amldask", "0.1.0"),
        locked("colorama", "0.4.6", more="marker = \"sys_platform == 'win32'\""),
        locked("numpy", "2.1.0", "cp313-cp313-macosx_14_0_arm64", LINUX, "cp313-cp313-win_amd64"),
        locked("zarr", "2.18.0", more="marker = \"python_full_version >= '3.13'\""),
        '[[packages]]\nname = "tool"\n',
        'vcs = {type = "git", url = "https://example.org/tool", commit-id = "c0"}\n',
    ]
)
LOCKED = [
    *("bokeh", DASK, *lines_of("numpy", "2.1.0", LINUX)),
    *("tool @ git+https://example.org/tool@c0", *lines_of("zarr", "2.18.0")),
]


@pytest.fixture(autouse=True)
def plain_script(private_machine):
    write("job.py", "print('hello')")


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("pylock.toml", LOCK.encode()),
        ("locks/pylock.cpu.toml", codecs.BOM_UTF8 + LOCK.replace("\n", "\r\n").encode()),
        ("pylock.toml", LOCK.encode("utf-16")),
        ("pylock.toml", (LOCK + "# As large as real ones are.\n" * 20_000).encode()),
    ],
    ids=["clean", "named", "utf-16", "large"],
)
def test_a_lock_gives_its_python_and_the_very_files_that_suit_a_node(name, saved):
    write(name, "").write_bytes(saved)
    assert packages(job_of("job.py", pip=name)) == (["python=3.13", "pip"], LOCKED)


def test_a_lock_for_one_python_chooses_it_by_its_wheels():
    write("pylock.toml", START + locked("numpy", "2.1.0", "cp314-cp314-manylinux2014_x86_64"))
    assert packages(job_of("job.py", pip="pylock.toml"))[0][0] == "python=3.14"


def test_a_lock_stands_for_the_header_that_it_meets():
    write("pylock.toml", LOCK)
    for wanted, words in (("zarr>=3", "zarr==2.18.0. No version is both"), ("s3fs", "pylock.toml lacks")):
        assert words in refusal(script(f"dependencies = ['{wanted}']"), pip="pylock.toml")
    path = script("dependencies = ['zarr<3', 'tool']\ntool.uv.sources.tool.git = 'https://example.org/tool'")
    assert packages(job_of(path, pip="pylock.toml"))[1] == LOCKED


def test_a_pool_takes_a_lock_that_matches_its_scheduler():
    def pool_lines(python):
        stack = choose_stack(load_settings(pip="pylock.toml"), False, python)
        return stack.software.pip_lines

    write("pylock.toml", LOCK + locked("dask", metadata.version("dask")))
    assert set(LOCKED[2:]) < set(pool_lines("3.13"))
    assert not [line for line in pool_lines("3.13") if line.startswith("pandas")]
    with pytest.raises(AmlDaskError, match="is for Python >=3.13, and the nodes would run 3.12"):
        pool_lines("3.12")
    write("pylock.toml", LOCK + locked("dask", "2025.1.0"))
    with pytest.raises(AmlDaskError, match="dask==2025.1.0, but the scheduler runs"):
        pool_lines("3.13")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (LOCK.replace('name = "numpy"', "name = numpy"), "line 15: not valid TOML"),
        (LOCK.replace('"1.0"', '"2.0"'), "is no valid lock file"),
        ("", "is no valid lock file"),
        (LOCK.replace(">=3.13", "<3.9"), "is for Python <3.9. Nodes can run Python 3.10"),
        (LOCK.replace("manylinux_2_17_x86_64", "manylinux_2_17_aarch64"), "does not suit the nodes"),
        (LOCK + locked("distributed", "2023.9.0"), "distributed==2023.9.0. Nodes need dask and distributed"),
        (
            LOCK + '[[packages]]\nname = "mine"\ndirectory = {path = "."}',
            "mine is locked to a file or folder",
        ),
        (LOCK.replace("org/tool", r"org/tool\n--pre"), "cannot use tool's address"),
        (LOCK.replace("https://files", "https://ada:secret@files"), "looks like a secret"),
        ("#" * 2**24 + "\n", "larger than 16,384 KiB"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_lock_that_nodes_cannot_use_is_refused(text, words):
    Path("pylock.toml").write_text(text)
    assert words in refusal("job.py", pip="pylock.toml")


@pytest.mark.parametrize("setting", ["pip", "environment"])
@pytest.mark.parametrize(
    ("name", "text", "command"),
    [
        ("uv.lock", "", "uv export --no-emit-project -o pylock.toml"),
        ("job.py.lock", "", "uv export --script job.py -o pylock.toml"),
        ("app/poetry.lock", "", "poetry export"),
        ("Pipfile.lock", "", "pipenv requirements"),
        ("pdm.lock", "", "pdm export"),
        ("pixi.lock", "", "pixi workspace export"),
        ("conda-lock.yml", "x" * 300_000, "conda-lock render --kind env"),
        ("frozen.yaml", "version: 1\nmetadata:\n  content_hash:\n" + "#" * 300_000, "conda-lock render"),
        ("spec.txt", "# platform: linux-64\n@EXPLICIT\nhttps://example.org/a.conda", "--file "),
        ("conda-linux-64.lock", "@EXPLICIT\r\n", "conda env export"),
    ],
    ids=lambda value: value[:20],
)
def test_another_tools_lock_is_refused_with_the_command_that_exports_it(setting, name, text, command):
    write(name, text)
    said = refusal("job.py", **{setting: name})
    assert "own lock file" in said and command in said
    with pytest.raises(AmlDaskError, match="own lock file"):
        choose_stack(load_settings(**{setting: name}), False)


@pytest.mark.parametrize(
    ("dependencies", "words"),
    [
        ("python=3.8, {pip: [distributed==2023.9.0]}", "python=3.8. Nodes can run Python 3.10 to 3.15"),
        ("python<3.10", "with Dask 2026.1.1 or later"),
        ("conda-forge::python=3.9.18=h0_cpython", "Nodes can run Python 3.10"),
        ("'python 3.8.*|3.9.*'", "Nodes can run Python 3.10"),
        ("python=3.12, {pip: [distributed==2023.9.0]}", "distributed==2023.9.0. Nodes need dask and"),
        ("dask-core=2024.1", "2026.1.1 or later, on Python 3.10 to 3.15"),
        ("dask=2026.1.1, distributed=2026.3.0", "in one version"),
    ],
)
def test_a_conda_file_that_is_too_old_is_refused_with_the_versions_that_work(dependencies, words):
    write("conda.yml", f"dependencies: [{dependencies}]")
    assert words in refusal("job.py", environment="conda.yml")


def test_an_old_dask_in_pip_is_refused_too():
    assert "--pip asks for dask<2025" in refusal("job.py", pip="dask<2025")


def test_an_empty_pip_item_is_passed_over_and_a_faulty_one_has_its_own_line():
    start = "name: a\ndependencies:\n  - gdal\n  - pip:\n" + "    - tqdm==1\n" * 15
    write("conda.yml", start + "    -\n    - ''\n")
    assert "tqdm==1" in packages(job_of("job.py", environment="conda.yml"))[1]
    write("conda.yml", start + "    - rich: 13\n")
    with pytest.raises(AmlDaskError, match="conda.yml, line 20: an item under `pip:`"):
        job_of("job.py", environment="conda.yml")
