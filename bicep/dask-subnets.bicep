metadata name = 'Dask subnets'
metadata description = 'Puts the rules of one workspace in front of subnets that exist, creating the security group unless one of them has it already.'

import { addressesType, daskRules, portsType } from 'dask-rules.bicep'

@description('Required. The workspace that the rules are named for.')
param workspaceResourceId string

@description('Required. The name of the virtual network.')
param virtualNetworkName string

@description('Required. The subnets of the clusters and compute instances, as subnet-lookup.bicep gives them.')
param subnets array

@description('Required. The names of those subnets that hold clusters.')
param clusterSubnetNames string[]

@description('Required. The private IP addresses of the compute instances.')
param instanceAddresses string[]

@description('Required. Whether the computes have public IPs.')
param publicIps bool

@description('Required. The name of the security group.')
param networkSecurityGroupName string

@description('Required. The ports that Dask listens on.')
param ports portsType

@description('Required. The priority of the first rule.')
param firstPriority int

@description('Required. The region of the virtual network.')
param location string

@description('Optional. Whether the security group exists even if no subnet has it.')
param keepGroup bool = false

@description('Optional. Whether to leave the rules as they are.')
param keepRules bool = false

@description('Optional. The NAT gateway for a subnet that has none.')
param natGatewayResourceId string = ''

@description('Optional. Tags of a new security group.')
param tags object = {}

func prefixesOf(subnets array) string[] =>
  filter(
    flatten(map(subnets, subnet => subnet.properties.?addressPrefix == null
      ? subnet.properties.addressPrefixes
      : [subnet.properties.addressPrefix])),
    prefix => !contains(prefix, ':')
  )

func groupOf(subnet object) string => toLower(subnet.properties.?networkSecurityGroup.?id ?? '')

var groupId = resourceId('Microsoft.Network/networkSecurityGroups', networkSecurityGroupName)
var groupExists = keepGroup || contains(map(subnets, subnet => groupOf(subnet)), toLower(groupId))
var others = filter(subnets, subnet => !contains(['', toLower(groupId)], groupOf(subnet)))
var groupIsUsed = length(others) < length(subnets)
var addresses = {
  instances: instanceAddresses
  clusters: prefixesOf(filter(subnets, subnet => contains(clusterSubnetNames, subnet.name)))
  public: publicIps ? prefixesOf(subnets) : []
  ssh: []
}
var suffix = uniqueString(deployment().name)

module group 'network-security-group.bicep' = if (groupIsUsed && !groupExists) {
  name: 'group-${suffix}'
  params: {
    name: networkSecurityGroupName
    location: location
    tags: tags
  }
}

module rules 'security-rules.bicep' = if (groupIsUsed && !keepRules) {
  name: 'rules-${suffix}'
  params: {
    networkSecurityGroupName: networkSecurityGroupName
    securityRules: daskRules(workspaceResourceId, addresses, ports, firstPriority)
  }
  dependsOn: [group]
}

module attachments 'subnet-attachments.bicep' = {
  name: 'attachments-${suffix}'
  params: {
    virtualNetworkName: virtualNetworkName
    subnets: subnets
    networkSecurityGroupResourceId: groupId
    natGatewayResourceId: natGatewayResourceId
  }
  dependsOn: [group, rules]
}

@description('The machines that the rules speak of.')
output addresses addressesType = addresses

@description('The subnets that have another security group, and so did not get the rules.')
output skippedSubnetNames string[] = map(others, subnet => subnet.name)
