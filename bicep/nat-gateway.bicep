metadata name = 'NAT gateway'
metadata description = 'The way out to Azure services and package indexes for computes that have no public IP.'

@description('Required. The name of the gateway and of its outbound address.')
param name string

@description('Optional. The region.')
param location string = resourceGroup().location

@description('Optional. Tags of both resources.')
param tags object?

resource outboundAddress 'Microsoft.Network/publicIPAddresses@2023-11-01' = {
  name: name
  location: location
  tags: tags
  sku: {
    name: 'Standard'
  }
  properties: {
    publicIPAllocationMethod: 'Static'
  }
}

resource natGateway 'Microsoft.Network/natGateways@2023-11-01' = {
  name: name
  location: location
  tags: tags
  sku: {
    name: 'Standard'
  }
  properties: {
    publicIpAddresses: [{ id: outboundAddress.id }]
  }
}

@description('The resource ID of the gateway.')
output resourceId string = natGateway.id
