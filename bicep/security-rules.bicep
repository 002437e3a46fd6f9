metadata name = 'Security rules'
metadata description = 'Adds rules to a security group that exists, and leaves its other rules alone.'

import { securityRuleType } from 'dask-rules.bicep'

@description('Required. The name of the security group.')
param networkSecurityGroupName string

@description('Required. The rules to add or update.')
param securityRules securityRuleType[]

resource networkSecurityGroup 'Microsoft.Network/networkSecurityGroups@2023-11-01' existing = {
  name: networkSecurityGroupName
}

// A security group takes one write at a time.
@batchSize(1)
resource rules 'Microsoft.Network/networkSecurityGroups/securityRules@2023-11-01' = [
  for rule in securityRules: {
    parent: networkSecurityGroup
    name: rule.name
    properties: rule.properties
  }
]
