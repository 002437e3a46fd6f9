"""What a script needs if it is to run here on a session, checked before anything is bought."""

from __future__ import annotations

from pathlib import Path

from amldask.checks import preflight
from amldask.session import shared
from amldask.settings import Settings, resolve_workspace
from amldask.settings.header import Header, read_header
from amldask.software import project_files
from amldask.software.code import bundling
from amldask.software.image import declared, image, locks


def provide_for(script: Path, settings: Settings) -> Settings:
    """The settings, with the packages of the script's header. It raises for what the script would lack."""
    header = read_header(script)
    declared.check_here(header, "`run` executes it in this environment", "run")
    workspace = resolve_workspace(settings)
    if workspace is None:
        return settings
    bundling.check_script(script)
    if project_files.uses_shared_path([script, *bundling.imported_files(script).values()]):
        shared.check_roles(workspace, settings.credential, (settings.pool,))
    return _with_packages(header, settings)


def _with_packages(header: Header, settings: Settings) -> Settings:
    if not header.dependencies or settings.environment == image.HERE or locks.among(settings.pip):
        return settings
    lines = [str(requirement) for requirement, _ in declared.for_nodes(header, None)]
    if preflight.builds_image(settings):
        declared.refuse_other_sources(header)
        lines = declared.as_installed(header)
    explicit = settings.origin.given.get("pip", ())
    of_the_file = [item for item in settings.pip if item not in explicit]
    return settings.model_copy(update={"pip": (*of_the_file, *lines, *explicit)})
