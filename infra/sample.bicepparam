using 'amlhpc_simple.bicep'

param name = 'amlhpc'

param loginSize = 'Standard_D4ds_v4'

param clusters = [
  { name: 'cpu', size: 'Standard_D4ds_v4', tier: 'Dedicated', maxNodes: 8 }
  { name: 'gpu', size: 'Standard_NC4as_T4_v3', tier: 'Dedicated', maxNodes: 2 }
]

param enableServerless = true

param tags = { workload: 'dask' }
