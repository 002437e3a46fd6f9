"""Draws the README's picture from the real output of two commands, run against the stand-in.

python -m scripts.picture
"""

import re
from html import escape

from benchmarks import setting
from tests import guard
from tests.support import ROOT, Cli

COLOURS = ("#e6edf3", "#7ee787")
COMMANDS = ("pool-up --pool cpu --nodes 2", "status")


def main():
    guard.install()
    lines = []
    with setting.private_machine(azure=True) as azure:
        azure.run_jobs, azure.queue_delay = True, 3
        Cli()("scheduler-up", "--session", "analysis")
        for command in COMMANDS:
            done = Cli()(*command.split())
            output = re.sub(r"\?wsid=\S+", "?...", done.stderr + done.stdout)
            lines += [f"$ amldask {command}", *output.splitlines(), ""]
    width, height = 32 + 8 * max(map(len, lines)), 14 + 19 * len(lines)
    texts = [
        f'<text x="16" y="{26 + 19 * row}" fill="{COLOURS[line[:1] == "$"]}">{escape(line)}</text>'
        for row, line in enumerate(lines)
    ]
    (ROOT / "docs" / "images" / "terminal.svg").write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" viewBox="0 0 {width} {height}"\n'
        ' font-family="ui-monospace, Menlo, Consolas, monospace" font-size="13">\n'
        "<style>text { white-space: pre }</style>\n"
        '<rect width="100%" height="100%" rx="8" fill="#161b22"/>\n' + "\n".join(texts) + "\n</svg>\n"
    )


if __name__ == "__main__":
    main()
