metadata name = 'Workspace private endpoint'
metadata description = 'A private endpoint for a workspace, with the DNS zones that lead to it.'

@description('Required. The name of the endpoint.')
param name string

@description('Required. The workspace.')
param workspaceResourceId string

@description('Required. The virtual network that resolves the names of the workspace.')
param virtualNetworkResourceId string

@description('Required. The subnet that the endpoint takes its addresses from.')
param subnetResourceId string

@description('Optional. The region.')
param location string = resourceGroup().location

@description('Optional. Tags of the endpoint and the zones.')
param tags object?

var zonesByCloud = {
  AzureCloud: ['privatelink.api.azureml.ms', 'privatelink.notebooks.azure.net']
  AzureUSGovernment: ['privatelink.api.ml.azure.us', 'privatelink.notebooks.usgovcloudapi.net']
  AzureChinaCloud: ['privatelink.api.ml.azure.cn', 'privatelink.notebooks.chinacloudapi.cn']
}
var zoneNames = zonesByCloud[environment().name]

resource zones 'Microsoft.Network/privateDnsZones@2020-06-01' = [
  for zoneName in zoneNames: {
    name: zoneName
    location: 'global'
    tags: tags
  }
]

resource zoneLinks 'Microsoft.Network/privateDnsZones/virtualNetworkLinks@2020-06-01' = [
  for (zoneName, index) in zoneNames: {
    parent: zones[index]
    name: last(split(virtualNetworkResourceId, '/'))
    location: 'global'
    properties: {
      registrationEnabled: false
      virtualNetwork: { id: virtualNetworkResourceId }
    }
  }
]

resource endpoint 'Microsoft.Network/privateEndpoints@2023-11-01' = {
  name: name
  location: location
  tags: tags
  properties: {
    subnet: { id: subnetResourceId }
    privateLinkServiceConnections: [
      {
        name: name
        properties: {
          privateLinkServiceId: workspaceResourceId
          groupIds: ['amlworkspace']
        }
      }
    ]
  }
}

resource endpointZones 'Microsoft.Network/privateEndpoints/privateDnsZoneGroups@2023-11-01' = {
  parent: endpoint
  name: 'default'
  properties: {
    privateDnsZoneConfigs: [
      for (zoneName, index) in zoneNames: {
        name: replace(zoneName, '.', '-')
        properties: { privateDnsZoneId: zones[index].id }
      }
    ]
  }
}
