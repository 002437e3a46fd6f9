"""Whether a job's nodes can pull the image that Azure ML builds for them."""

from __future__ import annotations

from contextlib import suppress

from amldask.backends.azure.arm import short
from amldask.backends.azure.backend import AzureBackend
from amldask.backends.base import Backend, Compute
from amldask.checks import identities, storage
from amldask.deploy import roles
from amldask.errors import AmlDaskError, BackendError
from amldask.model.spec import JobSpec


def check_pull(backend: Backend, compute: Compute, job: JobSpec) -> None:
    """Raises if they could not, for which Azure ML would fail the job after the build, with its nodes up.

    A cluster's role is left to `doctor`, since Azure ML may grant that one by itself.
    """
    registry_id = compute.keyless_registry
    is_built = isinstance(job.environment, dict) and "conda_file" in job.environment
    if not (registry_id and is_built and isinstance(backend, AzureBackend)):
        return
    cause = f"Nodes could not pull the image that is built for them: {short(registry_id)} has no admin user"
    if not compute.has_identity and compute.serverless:
        raise AmlDaskError(
            f"{cause}, and the workspace has no user-assigned identity for serverless nodes. Use a cluster "
            "with --pool, give `--environment here`, which needs no build, or have the workspace's owner "
            "give it such an identity with AcrPull, as `amldask deploy-workspace` does with enableServerless."
        )
    if not compute.has_identity:
        raise AmlDaskError(
            f"{cause}, and cluster {compute.name} has no identity. Give it a managed identity with AcrPull "
            "on the registry, or give `--environment here`, which needs no build."
        )
    if compute.serverless and (principal := _without_role(backend, compute, registry_id)):
        raise AmlDaskError(
            f"{cause}, and the workspace's user-assigned identity has no role on it. Run: az role assignment "
            f"create --assignee {principal} --role AcrPull --scope {registry_id}"
        )


def _without_role(backend: AzureBackend, compute: Compute, registry_id: str) -> str | None:
    """The nodes' default identity, if none of theirs may pull. None too if the caller may not see that."""
    with suppress(BackendError):
        principals = storage.principals_of(backend.arm, compute)
        granted = (roles.permissions_of(backend.arm, principal, registry_id) for principal in principals)
        if principals and not any(roles.permits(permissions, identities.PULL) for permissions in granted):
            return principals[0]
    return None
