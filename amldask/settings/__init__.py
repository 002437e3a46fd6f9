"""What the user asked for: one typed model, filled from flags, the environment and amldask.yaml."""

from amldask.settings.layers import load_settings
from amldask.settings.model import Settings
from amldask.settings.workspace import Workspace, resolve_workspace

__all__ = ["Settings", "Workspace", "load_settings", "resolve_workspace"]
