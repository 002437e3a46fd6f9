"""Writes what each shipped parameter file deploys as a flat template: `python -m tests.infra.expand FOLDER`.

checkov reads neither typed Bicep nor the JSON compiled from it, and passes both without one check.
"""

import json
import sys
import tempfile
from pathlib import Path

from tests.infra.scenery import az_deploy, shipped
from tests.standin import StandIn, network

SCHEMA = "https://schema.management.azure.com/schemas/2019-04-01/deploymentTemplate.json#"


def expand(name, folder):
    azure = StandIn(folder)
    try:
        az_deploy(azure, "infra/amlhpc_simple.json", **shipped(name))
        made = [
            network.view(azure, each)
            for each in dict.fromkeys(azure.deployed)
            if each.lower() in azure.resources
        ]
        listed = [each | {"apiVersion": azure.versions[each["type"]]} for each in made]
    finally:
        azure.close()
    return {"$schema": SCHEMA, "contentVersion": "1.0.0.0", "resources": listed}


if __name__ == "__main__":
    for name in ("sample", "hardened"):
        with tempfile.TemporaryDirectory() as scratch:
            Path(sys.argv[1], f"{name}.json").write_text(json.dumps(expand(name, Path(scratch)), indent=2))
