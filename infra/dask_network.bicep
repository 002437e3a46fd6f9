metadata name = 'Dask network add-on'
metadata description = 'Opens Dask\'s ports between the machines of one workspace, and closes them to all others, in a virtual network that exists. Deploy it to the resource group of that network.'

import { checkedPorts, checkedPrefixes, defaultPorts, defaultPriority, portsType } from '../bicep/dask-rules.bicep'

@description('Required. The workspace that the rules are named for.')
param workspaceResourceId string

@description('Required. The name of the virtual network.')
param virtualNetworkName string

@description('Required. The subnets of the clusters.')
@minLength(1)
param clusterSubnetNames string[]

@description('Required. The private IP addresses of the compute instances that run schedulers.')
@minLength(1)
param instanceAddresses string[]

@description('Optional. The subnets of those instances, where they are not among those of the clusters.')
param instanceSubnetNames string[] = []

@description('Optional. Whether the computes have public IPs, through which Azure must reach them.')
param publicIps bool = true

@description('Optional. The security group. Name one that a subnet already has, and it gains the rules; any other is created or replaced.')
@maxLength(80)
param networkSecurityGroupName string = take('amldask-${virtualNetworkName}-${clusterSubnetNames[0]}', 80)

@description('Optional. The ports that Dask listens on, in place of those in dask-rules.json.')
param ports portsType?

@description('Optional. The priority of the first rule, 1000 unless given. The rules lie within the hundred that it begins.')
@minValue(100)
@maxValue(3997)
param firstPriority int?

@description('Optional. The region of the virtual network.')
param location string = resourceGroup().location

@description('Optional. Tags of a new security group.')
param tags object = {}

var validPorts = checkedPorts(ports ?? defaultPorts())
var validAddresses = checkedPrefixes(instanceAddresses)
var suffix = uniqueString(workspaceResourceId, virtualNetworkName)

module subnets '../bicep/subnet-lookup.bicep' = {
  name: 'amldask-subnets-${suffix}'
  params: {
    virtualNetworkName: virtualNetworkName
    subnetNames: union(clusterSubnetNames, instanceSubnetNames)
  }
}

module dask '../bicep/dask-subnets.bicep' = {
  name: 'amldask-rules-${suffix}'
  params: {
    workspaceResourceId: workspaceResourceId
    virtualNetworkName: virtualNetworkName
    subnets: subnets.outputs.subnets
    clusterSubnetNames: clusterSubnetNames
    instanceAddresses: validAddresses
    publicIps: publicIps
    networkSecurityGroupName: networkSecurityGroupName
    ports: validPorts
    firstPriority: firstPriority ?? defaultPriority()
    location: location
    tags: tags
  }
}

@description('The subnets that have another security group, and so did not get the rules. `amldask deploy-network` handles those.')
output skippedSubnetNames string[] = dask.outputs.skippedSubnetNames
