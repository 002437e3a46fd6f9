metadata name = 'Login roles'
metadata description = 'Lets the identity of the login instance submit jobs and use blobs, and lets it and its user keep the keys of a TLS session.'

@description('Required. The object ID of the identity of the instance.')
param principalId string

@description('Required. The name of the workspace.')
param workspaceName string

@description('Required. The storage account of the workspace.')
param storageAccountName string

@description('Required. The key vault of the workspace.')
param keyVaultName string

@description('Optional. The object ID of the person that the instance is for.')
param userObjectId string = ''

@description('Optional. The name of an assignment of Contributor on the resource group. Without one, the identity is AzureML Data Scientist on the workspace and Reader on the group.')
param contributorAssignmentName string = ''

var roles = loadJsonContent('roles.json')
var leastPrivilege = empty(contributorAssignmentName)

resource workspace 'Microsoft.MachineLearningServices/workspaces@2024-04-01' existing = {
  name: workspaceName
}

resource storageAccount 'Microsoft.Storage/storageAccounts@2023-01-01' existing = {
  name: storageAccountName
}

resource vault 'Microsoft.KeyVault/vaults@2023-07-01' existing = {
  name: keyVaultName
}

resource onResourceGroup 'Microsoft.Authorization/roleAssignments@2022-04-01' = {
  name: leastPrivilege ? guid(resourceGroup().id, principalId, roles.reader) : contributorAssignmentName
  properties: {
    roleDefinitionId: subscriptionResourceId(
      'Microsoft.Authorization/roleDefinitions',
      leastPrivilege ? roles.reader : roles.contributor
    )
    principalId: principalId
    principalType: 'ServicePrincipal'
  }
}

resource submitsJobs 'Microsoft.Authorization/roleAssignments@2022-04-01' = if (leastPrivilege) {
  scope: workspace
  name: guid(workspace.id, principalId, roles.dataScientist)
  properties: {
    roleDefinitionId: subscriptionResourceId('Microsoft.Authorization/roleDefinitions', roles.dataScientist)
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

module keepsSecrets 'key-vault-grants.bicep' = {
  name: 'secrets-${uniqueString(deployment().name)}'
  params: {
    keyVaultName: keyVaultName
    usesRoles: vault.properties.?enableRbacAuthorization ?? false
    grants: concat(
      [{ principalId: principalId, principalType: 'ServicePrincipal', access: 'write' }],
      empty(userObjectId) ? [] : [{ principalId: userObjectId, principalType: 'User', access: 'write' }]
    )
  }
}
