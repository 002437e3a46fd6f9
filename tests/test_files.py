"""Files as people save them give the clean file's result, or a message with the line and the cause."""

import codecs
import re
import textwrap
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from amldask import AmlDaskError
from amldask.settings import Workspace, files, load_settings, resolve_workspace
from amldask.software.image.conda import read_conda_file
from amldask.software.image.requirements import requirement_lines

SETTINGS = """\
    idle_timeout: 30m
    held_timeout: "off"
    tls: true
    worker_ports: "30000:30100"
    env:
      GREETING: café
      RATIO: "30:10"
    pools:
      cpu:
        memory_limit: 4GiB
"""
AZUREML = """\
    {
      "subscription_id": "s",
      "resource_group": "g",
      "workspace_name": "w"
    }
"""
AMLHPC = """\
    {
      "current": "prod",
      "clusters": {"prod": {"subscription": "s", "resource_group": "g", "workspace": "w"}}
    }
"""
REQUIREMENTS = """\
    --extra-index-url https://example.org/simple
    scipy==1.14.1
    scikit-learn>=1.4
"""
CONDA = """\
    name: analysis
    channels:
      - conda-forge
    dependencies:
      - gdal=3.10
      - pip:
          - tqdm==4.66.5
    variables:
      RATIO: "30:10"
"""


def some_settings(path):
    found = load_settings()
    return (
        found.idle_timeout,
        found.held_timeout,
        found.tls,
        found.worker_ports,
        found.env,
        found.memory_limit,
    )


def workspace(path):
    return resolve_workspace(load_settings())


#: Each kind of file: its place, a clean text, its reader and what that gives.
KINDS = {
    "settings": (
        "amldask.yaml",
        SETTINGS,
        some_settings,
        (1800, None, "vault", (30000, 30100), {"GREETING": "café", "RATIO": "30:10"}, 2**32),
    ),
    "azureml": ("config.json", AZUREML, workspace, Workspace("s", "g", "w")),
    "amlhpc": ("~/.amlhpc/config.json", AMLHPC, workspace, Workspace("s", "g", "w")),
    "requirements": (
        "requirements.txt",
        REQUIREMENTS,
        lambda path: requirement_lines([str(path)]),
        ["--extra-index-url https://example.org/simple", "scipy==1.14.1", "scikit-learn>=1.4"],
    ),
    "conda": (
        "environment.yml",
        CONDA,
        read_conda_file,
        {
            "name": "analysis",
            "channels": ["conda-forge"],
            "dependencies": ["gdal=3.10", {"pip": ["tqdm==4.66.5"]}],
            "variables": {"RATIO": "30:10"},
        },
    ),
}
SAVED = {
    "clean": str.encode,
    "byte-order mark": lambda text: codecs.BOM_UTF8 + text.encode(),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "UTF-16 unmarked": lambda text: text.encode("utf-16-le"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "no last newline": lambda text: text.rstrip().encode(),
    "blanks": lambda text: ("\n" + text.replace("\n", "  \n\n")).encode(),
    "comments": lambda text: ("# für uns\n" + text.replace("\n", '  # it\'s "so": {\n')).encode(),
}


def clean(kind):
    return textwrap.dedent(KINDS[kind][1])


def read(kind, content):
    place, _, reader, _ = KINDS[kind]
    path = Path(place).expanduser()
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return reader(path)


def refusal(kind, content):
    with pytest.raises(AmlDaskError, match=re.escape(Path(KINDS[kind][0]).name)) as caught:
        read(kind, content)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def edited(kind, old, new):
    assert old in clean(kind)
    return clean(kind).replace(old, new)


@pytest.mark.parametrize("kind", KINDS)
def test_however_an_editor_saves_it(kind):
    results = {way: read(kind, save(clean(kind))) for way, save in SAVED.items()}
    assert results == dict.fromkeys(SAVED, KINDS[kind][-1])


@pytest.mark.parametrize(
    ("kind", "old", "new"),
    [
        ("settings", "idle_timeout", "idle-timeout"),
        ("settings", "idle_timeout", "IDLE_TIMEOUT"),
        ("settings", "idle_timeout", "idleTimeout"),
        ("settings", "idle_timeout", "---\nidle_timeout"),
        ("settings", "pools:\n  cpu:\n    memory_limit", "Pools:\n  CPU:\n    Memory-Limit"),
        ("settings", "true", "yes"),
        ("settings", "true", "On"),
        ("settings", '"', ""),
        ("settings", '"30000:30100"', "[30000, 30100]"),
        ("settings", "30m", "1800"),
        ("settings", "30m", "30 M"),
        ("settings", "  cpu:\n", "  other: &shared\n    memory_limit: 1GB\n  cpu:\n    <<: *shared\n"),
        ("settings", "tls:", "nodes:\ntls:"),
        ("azureml", "subscription_id", "subscriptionId"),
        ("azureml", "resource_group", "Resource-Group"),
        ("azureml", '"w"', '" w ", // ours\n /* "workspace_name": "old" */'),
        ("azureml", '"w"', '"w", "portal": "https://example.org/#a"'),
        ("amlhpc", '"current": "prod"', '"Current": "PROD"'),
        ("amlhpc", "resource_group", "resourceGroup"),
        ("requirements", "scikit-learn>=", "Scikit_Learn >= "),
        ("requirements", "url ", "url="),
        ("requirements", "scipy==", "scipy\\\n  =="),
        ("requirements", "1.4\n", "1.4 \\"),
        ("requirements", "scipy==1.14.1\n", "scipy==1.14.1\nSciPy==1.14.1\n"),
        ("conda", "dependencies", "Dependencies"),
        ("conda", '"', ""),
        ("conda", "variables:", "  -\nprefix: /home/someone/envs/analysis\nvariables:"),
    ],
)
def test_however_it_is_typed(kind, old, new):
    assert read(kind, edited(kind, old, new)) == KINDS[kind][-1]


@pytest.mark.parametrize(
    ("kind", "old", "new", "message"),
    [
        ("settings", "30m", "30:10", "line 1, idle_timeout: cannot use the value '30:10'"),
        ("settings", "30m", "1,5h", "line 1, idle_timeout: cannot use the value '1,5h'"),
        ("settings", '"30000:30100"', "30:10", "line 4, worker_ports: cannot use the value '30:10'"),
        ("settings", '"off"', "“off”", "line 2, held_timeout: cannot use"),
        ("settings", "tls: true", "tls: true\ntls: no", "line 4: 'tls' repeats the key on line 3"),
        ("settings", "tls:", "idle-timeout: 1h\ntls:", "line 3: 'idle-timeout' repeats the key on line 1"),
        ("settings", "RATIO", "GREETING", "line 7: 'GREETING' repeats the key on line 6"),
        ("settings", "  cpu:", "  CPU: {}\n  cpu:", "line 10: 'cpu' repeats the key on line 9"),
        ("settings", "  RATIO", "\tRATIO", "Use spaces, not tabs"),
        ("settings", "tls: ", "tls:\xa0", "line 3: a no-break"),
        ("settings", "    memory_limit", "\xa0\xa0\xa0\xa0memory_limit", "line 10: a no-break"),
        ("settings", "tls:", "prologue:\n  - ! grep -q x y\ntls:", "line 4: YAML takes ! for a tag"),
        ("settings", "tls:", "prologue:\n  - echo note: x\ntls:", "line 3, prologue: cannot use"),
        ("settings", "tls:", "---\ntls:", "line 3: not valid YAML"),
        ("settings", "idle_timeout", "```yaml\nidle_timeout", "line 1: not valid YAML"),
        ("settings", "café", "caf\x1b", "line 6: a control character"),
        (
            "azureml",
            '"g",',
            '"g",\n"resourceGroup": "h",',
            "line 4: 'resourceGroup' repeats the key on line 3",
        ),
        ("azureml", '"g",', '"g"', "line 4: not valid JSON"),
        ("azureml", '"w"', '"**w**"', "not a valid workspace"),
        ("azureml", '"w"', "null", "not fully configured"),
        ("amlhpc", '"prod",', '"prod",\n"current": "x",', "line 3: 'current' repeats the key on line 2"),
        ("amlhpc", '"prod",', '"prod.",', "has no profile 'prod.'"),
        ("requirements", "scipy==", "scipy=", "line 2: nodes cannot install 'scipy=1.14.1'"),
        ("requirements", "scipy==1.14.1", "-e .", "line 2: nodes cannot install '.'"),
        ("requirements", "scipy==1.14.1", "a @ file:///tmp/a", "line 2: nodes cannot install"),
        ("requirements", "scipy==1.14.1", "-r requirements.txt", "or itself"),
        ("conda", "channels", "chanels", "line 2: conda has no key 'chanels'. Did you mean 'channels'?"),
        ("conda", "variables", "Name", "line 8: 'Name' repeats the key on line 1"),
        ("conda", ":\n  - conda-forge", ": conda-forge", "line 2: expected `channels:` with a list"),
        ("conda", "- pip:", "- pip", "'pip - tqdm==4.66.5' is not one package"),
        ("conda", "      - tqdm", "  - tqdm", "`pip:` with a list"),
        ("conda", "tqdm==4.66.5", "-e .", "For your own modules use --code"),
    ],
)
def test_what_is_unclear_is_refused_with_the_line_and_cause(kind, old, new, message):
    assert message in refusal(kind, edited(kind, old, new))


def test_a_windows_code_page_is_named():
    assert "line 6: not UTF-8 or UTF-16" in refusal("settings", clean("settings").encode("cp1252"))


def test_included_requirements_travel_inline():
    Path("base").mkdir()
    Path("base/a.txt").write_text("-r b.txt\n", "utf-16")
    Path("base/b.txt").write_text("tqdm==4.66.5")
    assert read("requirements", "--requirement base/a.txt") == ["tqdm==4.66.5"]
    assert read("conda", edited("conda", "tqdm==4.66.5", "-r base/a.txt")) == KINDS["conda"][-1]


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_may_be_as_large_as_stated_and_no_larger(kind):
    full = clean(kind).encode().ljust(files.MAX_BYTES)
    assert read(kind, full) == KINDS[kind][-1]
    assert "larger than 256 KiB" in refusal(kind, full + b" ")


BOMBS = {
    "nested more than 20 levels": ["a: " + "[" * 100_000, "a: &a [*a]"],
    "Use fewer aliases": [
        "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(15)),
        "a0: &a0 {k: x}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n},' * 9}]}}\n" for n in range(9)),
        f"prologue: [&a {'x' * 100_000}{', *a' * 1000}]",
    ],
}


@pytest.mark.parametrize("kind", ["settings", "conda"])
def test_deep_nesting_and_alias_bombs_are_refused(kind):
    for message, texts in BOMBS.items():
        for text in texts:
            assert message in refusal(kind, text)


@pytest.mark.parametrize("kind", ["azureml", "amlhpc"])
def test_json_that_would_exhaust_the_parser_is_refused(kind):
    start = '{"workspace_name": '
    assert "nested more than 20 levels" in refusal(kind, start + "[" * 100_000)
    assert "not valid JSON" in refusal(kind, start + '"' + '\\"' * 100_000)
    assert "too many digits" in refusal(kind, start + "9" * 100_000 + "}")


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=100)
@given(data=st.data())
def test_a_slip_of_the_hand_gives_a_result_or_one_line_of_advice(kind, data):
    text = clean(kind)
    at, lost = data.draw(st.integers(0, len(text))), data.draw(st.integers(0, 12))
    typed = data.draw(st.text("\n\t \"'\\:,-#*&!|>?~=@[]{}\0é1", max_size=3))
    try:
        result = read(kind, text[:at] + typed + text[at + lost :])
    except AmlDaskError as error:
        assert "\n" not in str(error) and str(error).endswith((".", "?"))
    else:
        assert result is None or type(result) is type(KINDS[kind][-1])
