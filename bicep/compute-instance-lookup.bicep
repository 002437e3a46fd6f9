metadata name = 'Compute instance look-up'
metadata description = 'Reads what Azure gave a compute instance, whether it was created just now or long ago.'

@description('Required. The name of the workspace.')
param workspaceName string

@description('Required. The name of the instance.')
param name string

resource compute 'Microsoft.MachineLearningServices/workspaces/computes@2024-04-01' existing = {
  name: '${workspaceName}/${name}'
}

@description('The private IP address of the instance.')
output privateIpAddress string = compute.properties.properties.connectivityEndpoints.privateIpAddress

@description('The object ID of the identity of the instance.')
output principalId string = contains(compute.identity.type, 'SystemAssigned')
  ? compute.identity.principalId
  : items(compute.identity.userAssignedIdentities)[0].value.principalId
