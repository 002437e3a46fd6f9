using 'amlhpc_simple.bicep'

// Copy this file, and put your own network, zones, Log Analytics workspace and package index in it.
param name = 'amlhpc'

param leastPrivilege = true
param privateNetwork = true
param privateDependencies = true
param tls = 'vault'

param existingNetwork = {
  resourceGroupName: 'network'
  name: 'spoke'
  clusterSubnetName: 'nodes'
  loginSubnetName: 'logins'
  endpointSubnetName: 'endpoints'
  dnsZonesResourceGroupId: '/subscriptions/00000000-0000-0000-0000-000000000000/resourceGroups/dns'
}

param storage = { sharedKeys: false, redundancy: 'GZRS' }
param keyVault = { useRoles: true, purgeProtection: true }
param logAnalyticsResourceId = '/subscriptions/00000000-0000-0000-0000-000000000000/resourceGroups/management/providers/Microsoft.OperationalInsights/workspaces/logs'

param loginSize = 'Standard_D4ds_v4'
param loginSoftware = { requirement: 'amldask==0.2.0', indexUrl: 'https://packages.example.com/simple' }

param clusters = [
  { name: 'cpu', size: 'Standard_D4ds_v4', tier: 'Dedicated', maxNodes: 8, tags: { pool: 'cpu' } }
  { name: 'gpu', size: 'Standard_NC4as_T4_v3', tier: 'Dedicated', maxNodes: 2, tags: { pool: 'gpu' } }
]

param enableServerless = true

param tags = { workload: 'dask' }
