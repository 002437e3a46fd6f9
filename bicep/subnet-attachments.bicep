metadata name = 'Subnet attachments'
metadata description = 'Gives subnets a security group and a NAT gateway where they have none. A subnet that lacks nothing is not written.'

@description('Required. The name of the virtual network.')
param virtualNetworkName string

@description('Required. The subnets, as subnet-lookup.bicep gives them.')
param subnets array

@description('Required. The security group for a subnet that has none.')
param networkSecurityGroupResourceId string

@description('Optional. The NAT gateway for a subnet that has none.')
param natGatewayResourceId string = ''

var attachments = union(
  { networkSecurityGroup: { id: networkSecurityGroupResourceId } },
  empty(natGatewayResourceId) ? {} : { natGateway: { id: natGatewayResourceId } }
)
var lacking = filter(subnets, subnet => !empty(filter(items(attachments), item => !contains(subnet.properties, item.key))))

// Writing a subnet replaces it, so all that it has now is sent back.
@batchSize(1)
resource attached 'Microsoft.Network/virtualNetworks/subnets@2023-11-01' = [
  for subnet in lacking: {
    name: '${virtualNetworkName}/${subnet.name}'
    properties: union(attachments, subnet.properties)
  }
]
