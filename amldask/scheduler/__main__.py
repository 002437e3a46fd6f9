"""`control.process.command_line` starts this. Its arguments only make the process findable."""

import gc

gc.disable()  # Until it is up. Imports make no garbage, and looking for it takes a fifth of their time.

from amldask.serving import main  # noqa: E402

main()
