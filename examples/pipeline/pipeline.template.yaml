# Two steps, each a Dask cluster of its own. ./render.sh makes pipeline.yaml of this, for `az ml job create -f`.
$schema: https://azuremlschemas.azureedge.net/latest/pipelineJob.schema.json
type: pipeline
experiment_name: amldask
settings:
  default_compute: azureml:cpu
outputs:
  summary: {type: uri_folder, mode: rw_mount, path: "azureml://datastores/workspaceblobstore/paths/rain/"}
jobs:
  simulate:
    type: command
    component: ./simulate.yaml
    limits: {timeout: 3720}
    inputs:
      private_file: of simulate
    outputs:
      readings: {type: uri_folder, mode: rw_mount}
  summarise:
    type: command
    component: ./summarise.yaml
    limits: {timeout: 3720}
    inputs:
      private_file: of summarise
      readings: ${{parent.jobs.simulate.outputs.readings}}
    outputs:
      summary: ${{parent.outputs.summary}}
