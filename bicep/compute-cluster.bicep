metadata name = 'Compute cluster'
metadata description = 'A cluster in a subnet that releases idle nodes after two minutes. Its identity pulls images, uses storage and, if asked, gets session keys from a vault.'

import { keysVaultType } from 'key-vault-lookup.bicep'
import { targetsType } from 'grants.bicep'

@description('Required. The name of the workspace.')
param workspaceName string

@description('Required. The cluster.')
param cluster clusterType

@description('Required. The subnet of its nodes. Azure cannot change it later.')
param subnetResourceId string

@description('Required. What its identity gets roles on.')
param targets targetsType

@description('Required. The roles of its identity on the storage account, as keys of roles.json.')
param dataRoles string[]

@description('Required. The vault of session keys. Access policies are left to the caller, as a vault takes one at a time.')
param keysVault keysVaultType

@description('Required. Whether its nodes get session keys from that vault. If not, it has no right there.')
param usesVault bool

@description('Optional. Whether nodes are reached by Azure through a public IP. Azure cannot change it later.')
param publicIp bool = true

@description('Optional. The region.')
param location string = resourceGroup().location

@description('Optional. Tags of the cluster.')
param tags object?

resource compute 'Microsoft.MachineLearningServices/workspaces/computes@2024-04-01' = {
  name: '${workspaceName}/${cluster.name}'
  location: location
  tags: union(tags ?? {}, cluster.?tags ?? {})
  identity: { type: 'SystemAssigned' }
  properties: {
    computeType: 'AmlCompute'
    computeLocation: location
    disableLocalAuth: true
    properties: {
      osType: 'Linux'
      vmSize: cluster.size
      vmPriority: cluster.?tier ?? 'Dedicated'
      subnet: { id: subnetResourceId }
      enableNodePublicIp: publicIp
      remoteLoginPortPublicAccess: 'Disabled'
      scaleSettings: {
        minNodeCount: 0
        maxNodeCount: cluster.maxNodes
        nodeIdleTimeBeforeScaleDown: 'PT120S'
      }
    }
  }
}

module roles 'grants.bicep' = {
  name: 'roles-${uniqueString(deployment().name)}'
  params: {
    principalId: compute.identity.principalId
    roles: concat(['acrPull'], dataRoles)
    targets: targets
  }
}

module getsKeys 'key-vault-grants.bicep' = if (usesVault && keysVault.usesRoles) {
  name: 'keys-${uniqueString(deployment().name)}'
  scope: resourceGroup(keysVault.subscriptionId, keysVault.resourceGroupName)
  params: {
    vault: keysVault
    grants: [{ principalId: compute.identity.principalId, principalType: 'ServicePrincipal', access: 'read' }]
    granted: targets.granted
  }
}

@description('The object ID of the identity of the cluster.')
output principalId string = compute.identity.principalId

@export()
@description('A compute cluster, which gives a Dask session one pool.')
@sealed()
type clusterType = {
  @description('Required. The name, which is what `--pool` takes.')
  @minLength(2)
  @maxLength(32)
  name: string

  @description('Required. The VM size, such as Standard_D4ds_v4. Azure cannot change it later.')
  size: string

  @description('Optional. The tier, Dedicated unless given. Azure cannot change it later.')
  tier: ('Dedicated' | 'LowPriority')?

  @description('Required. The most nodes that it may have at once.')
  @minValue(1)
  maxNodes: int

  @description('Optional. Tags of this cluster, beside those of every resource.')
  tags: object?
}
