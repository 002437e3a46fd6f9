"""Blob storage's refusals, and whether a job's nodes can read a datastore."""

from dataclasses import replace

import pytest

from amldask.backends import open_backend
from amldask.backends.base import Compute
from amldask.checks.storage import nodes_problem
from amldask.errors import BackendError
from amldask.settings import Workspace
from tests.standin import resources, storage
from tests.standin.runner import FINAL
from tests.standin.server import GROUP, GROUP_ID, SUBSCRIPTION, WORKSPACE
from tests.support import until, write

CPU = Compute("cpu", "Standard_D2ds_v4", has_identity=True)
BARE = replace(CPU, has_identity=False)
SERVERLESS = replace(CPU, name="serverless", serverless=True)
BLOB_ROLE = "storageBlobDataContributor"
NO_CREDENTIAL = {"credentials": {"credentialsType": "None"}}
TEAM_IDENTITY = {"userAssignedIdentities": {"team": {"clientId": "team-client", "principalId": "team"}}}
INPUT = "inputs: {data: {type: uri_file, mode: download, path: 'azureml://datastores/workspaceblobstore/paths/a'}}"
OUTPUT = "outputs: {results: {type: uri_folder}}"
ON_CPU = "compute: azureml:cpu"


@pytest.fixture
def backend(azure):
    return open_backend(Workspace(SUBSCRIPTION, GROUP, WORKSPACE))


def uri(datastore):
    return f"azureml://datastores/{datastore}/paths/folder"


def refusal_of(call, *args):
    with pytest.raises(BackendError) as refused:
        call(*args)
    assert refused.value.status == 403
    return str(refused.value)


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("AuthorizationFailure", "the firewall of the storage account"),
        ("KeyBasedAuthenticationNotPermitted", "--system-datastores-auth-mode identity"),
        ("AuthorizationPermissionMismatch", "the datastore's credential does not allow this"),
        ("AuthenticationFailed", "has expired"),
    ],
)
def test_a_refusal_is_one_sentence_with_its_fix(azure, backend, code, words):
    azure.storage_refuses = code
    file = write("project/a.txt", "a")
    for said in (
        refusal_of(backend.find_upload, "a.txt", 1),
        refusal_of(backend.upload, "a.txt", file, lambda sent: None),
        refusal_of(backend.upload_code, file.parent),
    ):
        assert words in said
        assert not [
            text for text in ("<", ". ", "\n", "az login", "RequestId", storage.SIGNATURE) if text in said
        ]


def test_storage_that_goes_by_identity_needs_a_role_of_the_caller(azure, backend):
    azure.identity_datastore = True
    storage.add_account(azure)
    resources.assign(azure, GROUP_ID, "login-identity", "contributor")
    said = refusal_of(backend.find_upload, "a.txt", 1)
    assert "login-identity has no role that allows this in the storage account account," in said
    assert "Storage Blob Data Contributor" in said

    resources.assign(azure, storage.ACCOUNT_ID, "login-identity", BLOB_ROLE)
    stored = backend.upload("a.txt", write("a.txt", "a"), lambda sent: None)
    assert backend.find_upload("a.txt", 1) == stored

    azure.storage_refuses = "AuthenticationFailed"
    assert "az login --tenant" in refusal_of(backend.find_upload, "a.txt", 1)


def test_the_stand_in_fails_a_job_whose_nodes_cannot_use_its_datastore(azure, backend):
    def error_of(*lines):
        name = f"job-{len(azure.jobs)}"
        common = [
            "command: 'true'",
            "environment: azureml:amlhpc-ubuntu2204:1",
            "environment_variables: {A: b}",
        ]
        backend.submit(name, "\n".join([*common, "resources: {instance_count: 1}", *lines]))
        job = azure.jobs[name]
        until(lambda: job.status in (*FINAL, "Running"))
        assert (job.status == "Failed") == (job.started is None)
        assert backend.log_files(name) == {}
        return backend.failure(name)

    azure.run_jobs = False
    azure.computes["gpu"]["identity"] = None
    azure.workspace["identity"] = TEAM_IDENTITY
    assert error_of("compute: azureml:gpu", INPUT) == ""

    azure.identity_datastore = True
    assert "NoIdentityOnCompute" in error_of("compute: azureml:gpu", INPUT)
    assert "NoIdentityOnCompute" in error_of(OUTPUT)
    assert error_of("compute: azureml:gpu") == ""
    assert error_of("compute: azureml:gpu", INPUT, "identity: {type: user_identity}") == ""
    assert error_of(OUTPUT, "identity: {type: managed}") == ""

    storage.add_account(azure)
    assert "PermissionDenied" in error_of(ON_CPU, INPUT)
    resources.assign(azure, storage.ACCOUNT_ID, "cpu-identity", BLOB_ROLE)
    assert error_of(ON_CPU, INPUT) == ""


def test_a_datastore_with_a_credential_costs_one_request_and_suits_any_nodes(azure, backend):
    azure.other_datastores["lake"] = {}
    for _ in range(2):
        assert nodes_problem(backend, BARE) == ""
        assert nodes_problem(backend, BARE, uri("workspaceblobstore")) == ""
        assert nodes_problem(backend, BARE, uri("lake")) == ""
    backend.shared_storage("ada")
    asked = [request.path.rpartition("/")[2] for request in azure.seen(None, "^/subscriptions")]
    assert asked == ["workspaceblobstore", "lake"]


def test_nodes_with_no_identity_cannot_read_a_datastore_that_goes_by_one(azure, backend):
    azure.identity_datastore = True
    azure.other_datastores["lake"] = {"datastoreType": "AzureDataLakeGen2", "accountName": "stlake"}
    azure.other_datastores[storage.SHARE] = NO_CREDENTIAL
    assert nodes_problem(backend, BARE, uri("lake")) == (
        "The datastore lake goes by identity, and cluster cpu has none. "
        "Give it a managed identity with Storage Blob Data Contributor on stlake."
    )
    assert "workspaceblobstore goes by identity" in nodes_problem(backend, BARE)
    assert "Storage File Data Privileged Contributor" in nodes_problem(backend, BARE, uri(storage.SHARE))
    assert "Give the workspace a user-assigned" in nodes_problem(
        backend, replace(SERVERLESS, has_identity=False)
    )
    long_form = (
        f"azureml://subscriptions/{SUBSCRIPTION}/resourcegroups/{GROUP}/workspaces/%s/datastores/lake/paths/"
    )
    assert nodes_problem(backend, BARE, long_form % WORKSPACE.upper())
    for untold in (
        long_form % "other",
        uri("missing"),
        "azureml:flights:1",
        "https://example.test/a",
        "folder",
    ):
        assert nodes_problem(backend, BARE, untold) == ""
    assert nodes_problem(open_backend(None), BARE) == ""


def test_an_identity_needs_a_role_unless_that_cannot_be_told(azure, backend):
    azure.identity_datastore = True
    azure.workspace["identity"] = TEAM_IDENTITY
    account = storage.add_account(azure)
    assert nodes_problem(backend, CPU).endswith(
        f'--assignee cpu-identity --role "Storage Blob Data Contributor" --scope {storage.ACCOUNT_ID}'
    )
    assert "--assignee team " in nodes_problem(backend, SERVERLESS)

    located = {"accountName": "stscience", "subscriptionId": SUBSCRIPTION, "resourceGroup": GROUP}
    azure.other_datastores = {"near": located, "far": {"accountName": "stfar"}}
    assert "--assignee cpu-identity" in nodes_problem(backend, CPU, uri("near"))
    assert nodes_problem(backend, CPU, uri("far")) == ""
    account["properties"]["isHnsEnabled"] = True
    assert nodes_problem(backend, CPU, uri("near")) == ""
    account["properties"]["isHnsEnabled"] = False

    azure.fail("GET", "/roleAssignments", 403)
    assert nodes_problem(backend, CPU) == ""
    container = f"{storage.ACCOUNT_ID}/blobServices/default/containers/workspaceblobstore"
    resources.assign(azure, container, "cpu-identity", BLOB_ROLE)
    assert nodes_problem(backend, CPU) == ""
    assert nodes_problem(backend, CPU, uri("near"))
