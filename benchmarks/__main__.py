"""Times amldask beside its peers, in turn, in one run.

python -m benchmarks [--rounds N] [NAME ...]
"""

import argparse
from statistics import median

from benchmarks import peers, setting


def spread(values, unit):
    digits = 2 if median(values) < 100 and unit == "s" else 0
    return f"{median(values):,.{digits}f} {unit} ({min(values):,.{digits}f}-{max(values):,.{digits}f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("names", nargs="*", help=f"some of: {', '.join(peers.ALL)}")
    args = parser.parse_args()
    setting.install_peers()
    setting.isolate()
    print("| Work | Beside | amldask | Peer | Ratio | Target | Met |\n|-|-|-|-|-|-|-|")
    for name in args.names or peers.ALL:
        for row in peers.ALL[name](args.rounds):
            ratio = median(row.ours) / median(row.theirs)
            met = ratio >= row.target if row.more_is_better else ratio <= row.target
            cells = [
                row.work,
                row.peer,
                spread(row.ours, row.unit),
                spread(row.theirs, row.unit),
                f"{ratio:.2f}x",
            ]
            target = f"at {'least' if row.more_is_better else 'most'} {row.target}x"
            print("|", " | ".join([*cells, target, "yes" if met else "**no**"]), "|", flush=True)


if __name__ == "__main__":
    main()
