metadata name = 'Cluster roles'
metadata description = 'Lets the identity of a cluster pull images, read and write blobs, and get the keys of a TLS session.'

@description('Required. The object ID of the identity of the cluster.')
param principalId string

@description('Required. The storage account of the workspace.')
param storageAccountName string

@description('Required. The key vault of the workspace.')
param keyVaultName string

var roles = loadJsonContent('roles.json')

resource storageAccount 'Microsoft.Storage/storageAccounts@2023-01-01' existing = {
  name: storageAccountName
}

resource vault 'Microsoft.KeyVault/vaults@2023-07-01' existing = {
  name: keyVaultName
}

// On the resource group, not the registry: Azure ML may grant AcrPull there by itself, under a name of its own,
// and the same grant under a second name would fail the deployment.
resource pullsImages 'Microsoft.Authorization/roleAssignments@2022-04-01' = {
  name: guid(resourceGroup().id, principalId, roles.acrPull)
  properties: {
    roleDefinitionId: subscriptionResourceId('Microsoft.Authorization/roleDefinitions', roles.acrPull)
    principalId: principalId
    principalType: 'ServicePrincipal'
  }
}

resource usesBlobs 'Microsoft.Authorization/roleAssignments@2022-04-01' = {
  scope: storageAccount
  name: guid(storageAccount.id, principalId, roles.storageBlobDataContributor)
  properties: {
    roleDefinitionId: subscriptionResourceId('Microsoft.Authorization/roleDefinitions', roles.storageBlobDataContributor)
    principalId: principalId
    principalType: 'ServicePrincipal'
  }
}

module getsSecrets 'key-vault-grants.bicep' = {
  name: 'secrets-${uniqueString(deployment().name)}'
  params: {
    keyVaultName: keyVaultName
    usesRoles: vault.properties.?enableRbacAuthorization ?? false
    grants: [{ principalId: principalId, principalType: 'ServicePrincipal', access: 'read' }]
  }
}
