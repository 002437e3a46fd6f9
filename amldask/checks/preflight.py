"""The cheap checks that `pool-up` makes before it creates anything. `doctor` has the thorough ones."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import product
from pathlib import Path, PurePosixPath

from amldask.backends.base import Compute, Instance
from amldask.errors import AmlDaskError
from amldask.model.words import count, duration, size
from amldask.node.layout import Layout, port_shortage
from amldask.settings import Settings
from amldask.settings.layers import is_conda_file
from amldask.software.image import image, locks
from amldask.software.image.conda import read_conda_file
from amldask.software.image.conflicts import refuse_conflicts
from amldask.software.image.requirements import requirement_lines
from amldask.software.image.versions import PYTHON, installed_versions

DAY = 86400


def check_size(settings: Settings, least: int = 1) -> None:
    """What the numbers alone show."""
    low, high, at_least = settings.min_nodes, settings.max_nodes, settings.at_least
    if low is not None or high is not None:
        if high is None:
            raise AmlDaskError("--min-nodes needs --max-nodes, the most that the pool may grow to.")
        if settings.given("nodes") or at_least is not None:
            raise AmlDaskError("Give either --nodes or --min-nodes and --max-nodes, not both.")
        if high < max(low or 0, 1):
            raise AmlDaskError(f"--max-nodes is {high}. It must be at least 1, and at least --min-nodes.")
    elif settings.nodes < least:
        raise AmlDaskError("--nodes must be 1 or more. To end a pool, use `amldask down --pool NAME`.")
    elif at_least is not None and not 1 <= at_least <= settings.nodes:
        raise AmlDaskError(f"--at-least must be from 1 to --nodes, which is {settings.nodes}.")
    check_ceiling(settings, 0)
    for mount, output in product(map(PurePosixPath, settings.mounts), map(PurePosixPath, settings.outputs)):
        if mount.is_relative_to(output) or output.is_relative_to(mount):
            raise AmlDaskError(f"The mount {mount} and the output {output} overlap. Choose separate places.")
    if settings.nworkers and (shortage := port_shortage(settings.nworkers, *settings.worker_ports)):
        raise AmlDaskError(shortage)


def check_not_serverless(settings: Settings) -> None:
    """In the file they may stand for `submit`'s sake."""
    if settings.origin.given.get("vm_size") or settings.origin.given.get("spot"):
        raise AmlDaskError(
            "vm_size and spot are for a standalone job: `amldask submit`, or `amldask render --standalone`. "
            "A pool takes both from its cluster, so choose that with --pool."
        )


def check_lifetime(settings: Settings) -> None:
    """Of what the caller gives. A stored lifetime is only cut to the ceiling."""
    ceiling = settings.limits.lifetime
    if ceiling and settings.given("lifetime") and (settings.lifetime or ceiling + 1) > ceiling:
        raise AmlDaskError(
            f"--lifetime is above the ceiling of {duration(ceiling)} that limits.lifetime sets. Ask for less."
        )


def check_ceiling(settings: Settings, elsewhere: int) -> None:
    """`elsewhere` counts the nodes that the session's other pools have or may grow to."""
    ceiling, wanted = settings.limits.nodes, settings.max_nodes or settings.nodes
    if ceiling is not None and wanted + elsewhere > ceiling:
        others = f", beside {elsewhere} in other pools," if elsewhere else ""
        raise AmlDaskError(
            f"{count(wanted, 'node')}{others} would pass the session's ceiling of {ceiling} that "
            "limits.nodes sets. Ask for fewer."
        )


def check_local(settings: Settings, layout: Layout, nodes: int) -> Iterator[str]:
    """Raises for what cannot work on this machine, and yields warnings."""
    if shortage := port_shortage(layout.processes * nodes, *settings.worker_ports):
        raise AmlDaskError(f"Local nodes share this machine's ports. {shortage}")
    for place, source in settings.mounts.items():
        if not Path(source).is_absolute() or not Path(source).exists():
            raise AmlDaskError(
                f"mounts: on the local backend {place} needs a folder's full path, not {source!r}."
            )
    for place, folder in settings.outputs.items():
        if not Path(folder).is_absolute():
            raise AmlDaskError(f"outputs: on the local backend {place} needs a full path, not {folder!r}.")
    if settings.environment != image.HERE and (settings.environment or settings.pip):
        yield "Local nodes run in this Python: nothing is built or installed for --environment or --pip."


def check_network(cluster: Compute) -> None:
    """For a pool, whose scheduler is outside its job."""
    if cluster.managed_network and not cluster.subnet:
        raise AmlDaskError(
            f"Cluster {cluster.name} is in its workspace's managed virtual network, where no rule can be "
            "added and nodes may not reach a scheduler. Use `amldask submit`, which needs no rule, or a "
            "workspace whose computes are in your own network; `amldask deploy-workspace` makes one."
        )
    if not cluster.subnet:
        raise AmlDaskError(
            f"Cluster {cluster.name} has no subnet, so its nodes cannot reach the scheduler. Azure cannot "
            "add one later. Use `amldask submit`, which needs none, or create a cluster in the "
            "ComputeInstance's network, as `amldask deploy-workspace` does."
        )


def check_mounts(settings: Settings) -> None:
    for place, source in settings.mounts.items():
        if not re.match(r"(azureml:|abfss://|wasbs://|https://)\S", source):
            raise AmlDaskError(
                f"mounts: {place} needs azureml://datastores/NAME/paths/PATH or azureml:ASSET:VERSION, "
                f"not {source!r}."
            )
    for place, path in settings.outputs.items():
        if not re.match(r"azureml://(\S+/)?datastores/[^/]+/paths/", path):
            raise AmlDaskError(f"outputs: {place} needs azureml://datastores/NAME/paths/PATH, not {path!r}.")


def longest_job(low_priority: bool) -> float:
    return (7 if low_priority else 21) * DAY


def check_cluster(
    settings: Settings, cluster: Compute, instance: Instance | None, needed: int, more: int, by_vault: bool
) -> Iterator[str]:
    """Raises unless the cluster can give `needed` nodes, `more` of them new, and yields warnings."""
    name = cluster.name
    if cluster.max_nodes is not None and needed > cluster.max_nodes:
        raise AmlDaskError(
            f"Cluster {name} has a maximum of {count(cluster.max_nodes, 'node')}, not {needed}. "
            "Ask for fewer, or have its maximum raised."
        )
    if cluster.quota_nodes is not None and needed > cluster.quota_nodes:
        raise AmlDaskError(
            f"The quota for {cluster.size} allows {count(cluster.quota_nodes, 'node')}, not {needed}. "
            "Ask for fewer, or request more quota in the studio."
        )
    if cluster.serverless and cluster.blocks_serverless:
        raise AmlDaskError(
            f"Serverless nodes could not reach {cluster.blocks_serverless}, which is behind a network rule, "
            "since the workspace names no subnet for them. Use a cluster with --pool, or have the "
            "workspace's owner set its serverless_compute.custom_subnet, as `amldask deploy-workspace` does "
            "with enableServerless."
        )
    if by_vault and cluster.serverless and not cluster.has_identity:
        raise AmlDaskError(
            "The workspace has no user-assigned identity, so serverless nodes cannot read the TLS key from "
            "Key Vault. Give it one, use a cluster that has an identity, or give `--tls storage`."
        )
    if by_vault and not cluster.has_identity:
        raise AmlDaskError(
            f"Cluster {name} has no managed identity, so its nodes cannot read the TLS key from Key Vault. "
            "Give it one, whose access `amldask doctor` checks, or start the session with `--tls storage`."
        )
    check_mounts(settings)
    check_image_build(settings, cluster)
    longest = longest_job(cluster.low_priority)
    if (settings.lifetime or 0) > longest:
        raise AmlDaskError(f"Azure ML ends a job on {name} after {duration(longest)}. Lower --lifetime.")
    if cluster.free_quota_nodes is not None and more > cluster.free_quota_nodes:
        yield f"The unused quota covers only {count(cluster.free_quota_nodes, 'node')}, so the job may queue."
    if instance and instance.subnet and _network(instance.subnet) != _network(cluster.subnet or ""):
        yield f"Cluster {name} is in another virtual network than this machine; they must be peered."
    if instance and not instance.subnet:
        yield f"{instance.name} is in no subnet of yours, so nodes may not reach it; see `amldask doctor`."


def builds_image(settings: Settings) -> bool:
    return settings.environment is None or is_conda_file(settings.environment)


def check_image_build(settings: Settings, cluster: Compute) -> str:
    if not builds_image(settings):
        return "The environment is given, so amldask has no image built."
    if cluster.blocks_builds:
        raise AmlDaskError(
            f"Azure ML cannot build the nodes' image: {cluster.blocks_builds} is behind a network rule, and "
            "the workspace has no imageBuildCompute. Name a CPU cluster in its network with `az ml workspace "
            "update --image-build-compute CLUSTER`, or use `environment: here` or an --environment that is "
            "already built."
        )
    return "No network rule that you can read keeps Azure ML from building images."


def check_packages(settings: Settings) -> str:
    """Otherwise the user would learn it from a build that fails after minutes, or from a task."""
    if not builds_image(settings):
        return "The environment is given, and each node checks it."
    chosen = requirement_lines(settings.pip)
    conda = read_conda_file(Path(settings.environment)) if settings.environment else None
    needs = image.choose_software(PYTHON, locks.beside(settings.pip, chosen, installed_versions()), chosen)
    lines = image.built_environment(needs, False, conda)["conda_file"]["dependencies"][-1]["pip"]
    refuse_conflicts(lines, ours=needs.advised)
    return "The versions pinned for the nodes fit together."


def check_layout(settings: Settings, layout: Layout, cores: int | None, memory: int | None) -> Iterator[str]:
    if shortage := port_shortage(layout.processes, *settings.worker_ports):
        raise AmlDaskError(shortage)
    if memory and layout.processes * layout.memory > memory:
        yield f"The memory limits add up to more than the node's {size(memory)}, so it may run out."
    if cores and (threads := layout.processes * layout.threads) > cores:
        yield f"{threads} threads will share a node's {count(cores, 'core')}."


def _network(subnet: str) -> str:
    return subnet.lower().partition("/subnets/")[0]
