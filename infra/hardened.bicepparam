using 'amlhpc_simple.bicep'

param name = 'amlhpc'

param leastPrivilege = true
param privateNetwork = true

param clusters = [
  { name: 'cpu', size: 'Standard_F16s_v2', tier: 'Dedicated', maxNodes: 8 }
  { name: 'gpu', size: 'Standard_NC4as_T4_v3', tier: 'Dedicated', maxNodes: 2 }
]

param tags = { workload: 'dask' }
