"""An HTTPS stand-in for Azure that the real SDKs reach through their standard variables.

Each module here adds routes with `@route` and its share of the state with `@setup`.
"""

import importlib
import pkgutil

from tests.standin.server import StandIn

for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")

__all__ = ["StandIn"]
