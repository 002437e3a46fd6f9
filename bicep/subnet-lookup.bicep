metadata name = 'Subnet look-up'
metadata description = 'Reads subnets. As a module of its own it can wait for whatever creates them, and feed a module that writes them.'

@description('Required. The name of the virtual network.')
param virtualNetworkName string

@description('Required. The names of the subnets.')
param subnetNames string[]

resource subnets 'Microsoft.Network/virtualNetworks/subnets@2023-11-01' existing = [
  for name in subnetNames: {
    name: '${virtualNetworkName}/${name}'
  }
]

@description('The name and the present properties of each subnet.')
output subnets array = [
  for (name, index) in subnetNames: {
    name: name
    properties: subnets[index].properties
  }
]
