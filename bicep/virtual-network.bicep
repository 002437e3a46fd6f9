metadata name = 'Virtual network'
metadata description = 'Creates a virtual network and the subnets listed. Other subnets stay.'

@description('Required. The name of the virtual network.')
param name string

@description('Required. The address space.')
param addressPrefix string

@description('Required. The subnets.')
param subnets subnetType[]

@description('Optional. The region.')
param location string = resourceGroup().location

@description('Optional. Tags of the virtual network.')
param tags object?

// From API version 2023-11-01 on, a network that lists no subnets keeps those it has.
resource virtualNetwork 'Microsoft.Network/virtualNetworks@2023-11-01' = {
  name: name
  location: location
  tags: tags
  properties: {
    addressSpace: {
      addressPrefixes: [addressPrefix]
    }
  }
}

// A virtual network takes one write at a time.
@batchSize(1)
resource virtualNetworkSubnets 'Microsoft.Network/virtualNetworks/subnets@2023-11-01' = [
  for subnet in subnets: {
    parent: virtualNetwork
    name: subnet.name
    properties: {
      addressPrefix: subnet.addressPrefix
      networkSecurityGroup: subnet.?networkSecurityGroupName == null
        ? null
        : { id: resourceId('Microsoft.Network/networkSecurityGroups', subnet.?networkSecurityGroupName ?? '') }
    }
  }
]

type subnetType = {
  @description('Required. The name of the subnet.')
  name: string

  @description('Required. The addresses of the subnet.')
  addressPrefix: string

  @description('Optional. The security group of the subnet, in the same resource group.')
  networkSecurityGroupName: string?
}
