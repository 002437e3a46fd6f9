metadata name = 'User-assigned identity'
metadata description = 'An identity that exists before what uses it, so that it can have its roles by then.'

@description('Required. The name of the identity.')
param name string

@description('Optional. The region.')
param location string = resourceGroup().location

@description('Optional. Tags of the identity.')
param tags object?

resource identity 'Microsoft.ManagedIdentity/userAssignedIdentities@2023-01-31' = {
  name: name
  location: location
  tags: tags
}

@description('The object ID of the identity.')
output principalId string = identity.properties.principalId
