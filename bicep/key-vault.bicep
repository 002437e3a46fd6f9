metadata name = 'Key vault'
metadata description = 'Creates a vault with no grants. Deploying it over one that exists drops its access policies.'

@description('Required. The name of the vault.')
@maxLength(24)
param name string

@description('Optional. Whether roles, and not access policies, decide who may use the vault.')
param enableRbacAuthorization bool = false

@description('Optional. The region.')
param location string = resourceGroup().location

@description('Optional. Tags of the vault.')
param tags object?

resource vault 'Microsoft.KeyVault/vaults@2023-07-01' = {
  name: name
  location: location
  tags: tags
  properties: {
    tenantId: subscription().tenantId
    sku: { family: 'A', name: 'standard' }
    enableSoftDelete: true
    enableRbacAuthorization: enableRbacAuthorization
    accessPolicies: []
  }
}

@description('The resource ID of the vault.')
output resourceId string = vault.id
