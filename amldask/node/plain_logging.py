"""What the scheduler and local nodes log through, where the user's logging needs the user's folder.

`settings.set_aside` names each function after its table in the configuration. They ignore its options.
"""

from __future__ import annotations

import logging


def handlers(**_: object) -> logging.Handler:
    return logging.StreamHandler()


def formatters(**_: object) -> logging.Formatter:
    return logging.Formatter("%(asctime)s - %(name)s - %(levelname)s - %(message)s")


def filters(**_: object) -> logging.Filter:
    return logging.Filter()
