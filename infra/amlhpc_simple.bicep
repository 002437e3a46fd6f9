metadata name = 'Workspace for Dask'
metadata description = 'A workspace, its network, a login instance and clusters, with Dask\'s ports open to those machines alone. Its names are those of amlhpc\'s template, so it can be deployed over an amlhpc workspace.'

import { clusterType } from '../bicep/compute-cluster.bicep'
import { checkedPorts, checkedPrefixes, daskRules, defaultPorts, defaultPriority, portsType } from '../bicep/dask-rules.bicep'

@description('Required. The stem of every resource name: lower-case letters and digits.')
@minLength(4)
param name string

@description('Optional. Whether the login instance accepts SSH from the internet.')
param enableLoginSsh bool = false

@description('Optional. The public key that may log in. Required when enableLoginSsh is true.')
param loginSshPublicKey string = ''

@description('Optional. Whether to have a login instance. Without one, run `amldask deploy-network` after creating your own.')
param enableLogin bool = true

@description('Optional. The VM size of the login instance.')
param loginSize string = 'Standard_F2s_v2'

@description('Optional. The object ID of the person that the login instance is for. A pipeline must give one.')
param loginUserObjectId string = ''

@description('Optional. The clusters. One that is taken off the list is not deleted.')
@minLength(1)
param clusters clusterType[] = [{ name: 'f4s', size: 'Standard_F4s_v2', maxNodes: 5 }]

@description('Optional. Whether the login instance is AzureML Data Scientist and Reader in place of Contributor, and a new vault uses roles.')
param leastPrivilege bool = false

@description('Optional. Whether the computes have no public IPs, and the workspace is reached only through a private endpoint. Adds a NAT gateway.')
param privateNetwork bool = false

@description('Optional. The ports that Dask listens on, in place of those in dask-rules.json.')
param ports portsType?

@description('Optional. The addresses of the network and its subnets.')
param prefixes prefixesType = { virtualNetwork: '10.0.0.0/16', cluster: '10.0.1.0/24', anf: '10.0.2.0/24' }

@description('Optional. What exists already and must not be written again, as that would drop what others added to it. `amldask deploy-workspace` looks and fills this in. Left out, it is the vault and the network if this template was deployed here before.')
param keep keepType[]?

@description('Optional. Tags of every resource.')
param tags object?

var postfix = '${uniqueString(subscription().subscriptionId, resourceGroup().name)}z'
var stem = take('${name}${postfix}', 18)
var workspaceName = 'ml${stem}'
var storageAccountName = 'st${stem}'
var keyVaultName = 'kv${stem}'
var virtualNetworkName = 'vn${stem}'
var securityGroupName = 'amldask-${virtualNetworkName}-cluster'
var loginName = 'login-${postfix}'

var workspaceResourceId = resourceId('Microsoft.MachineLearningServices/workspaces', workspaceName)
var subnetResourceId = resourceId('Microsoft.Network/virtualNetworks/subnets', virtualNetworkName, 'cluster')

// A template cannot ask whether a resource exists, so it leaves a tag on the resource group for its next run.
var marker = 'amldask-${workspaceName}'
var groupTags = resourceGroup().?tags ?? {}
var kept = keep ?? (contains(groupTags, marker) ? ['keyVault', 'virtualNetwork'] : [])

var validPorts = checkedPorts(ports ?? defaultPorts())
var validPrefixes = checkedPrefixes([prefixes.virtualNetwork, prefixes.cluster, prefixes.anf])

// amldask and amlhpc both read SUBSCRIPTION, which Azure does not set on an instance.
var creationScript = join(
  concat(
    ['echo export SUBSCRIPTION=${subscription().subscriptionId} > /etc/profile.d/amlhpc.sh'],
    leastPrivilege || privateNetwork ? [] : ['pip install amlhpc || echo amlhpc was not installed >&2']
  ),
  '\n'
)

// The subnet needs its security group, the instance needs the subnet, and some rules need the address of the
// instance. So the rules come in two parts: those that the computes need in order to start, then the rest.
module securityGroup '../bicep/network-security-group.bicep' = if (!contains(kept, 'virtualNetwork') && !contains(kept, 'networkSecurityGroup')) {
  name: '${stem}-security-group'
  params: {
    name: securityGroupName
    tags: tags ?? {}
  }
}

module virtualNetwork '../bicep/virtual-network.bicep' = if (!contains(kept, 'virtualNetwork')) {
  name: '${stem}-network'
  params: {
    name: virtualNetworkName
    addressPrefix: validPrefixes[0]
    subnets: [
      { name: 'cluster', addressPrefix: validPrefixes[1], networkSecurityGroupName: securityGroupName }
      { name: 'anf', addressPrefix: validPrefixes[2] }
    ]
    tags: tags
  }
  dependsOn: [securityGroup]
}

module natGateway '../bicep/nat-gateway.bicep' = if (privateNetwork) {
  name: '${stem}-nat-gateway'
  params: {
    name: 'ng${stem}'
    tags: tags
  }
}

module subnet '../bicep/subnet-lookup.bicep' = {
  name: '${stem}-subnet'
  params: {
    virtualNetworkName: virtualNetworkName
    subnetNames: ['cluster']
  }
  dependsOn: [virtualNetwork]
}

module subnetRules '../bicep/dask-subnets.bicep' = {
  name: '${stem}-subnet-rules'
  params: {
    workspaceResourceId: workspaceResourceId
    virtualNetworkName: virtualNetworkName
    subnets: subnet.outputs.subnets
    clusterSubnetNames: ['cluster']
    instanceAddresses: []
    publicIps: !privateNetwork
    networkSecurityGroupName: securityGroupName
    ports: validPorts
    firstPriority: defaultPriority()
    location: resourceGroup().location
    keepGroup: contains(kept, 'networkSecurityGroup')
    keepRules: contains(kept, 'securityRules')
    natGatewayResourceId: privateNetwork ? resourceId('Microsoft.Network/natGateways', 'ng${stem}') : ''
    tags: tags ?? {}
  }
  dependsOn: [natGateway]
}

module keyVault '../bicep/key-vault.bicep' = if (!contains(kept, 'keyVault')) {
  name: '${stem}-key-vault'
  params: {
    name: keyVaultName
    enableRbacAuthorization: leastPrivilege
    tags: tags
  }
}

resource deployed 'Microsoft.Resources/tags@2023-07-01' = if (!contains(groupTags, marker)) {
  name: 'default'
  properties: {
    tags: union(groupTags, { '${marker}': 'deployed' })
  }
  dependsOn: [keyVault, virtualNetwork]
}

module workspace '../bicep/workspace.bicep' = {
  name: '${stem}-workspace'
  params: {
    name: workspaceName
    storageAccountName: storageAccountName
    containerRegistryName: 'cr${stem}'
    applicationInsightsName: 'ai${stem}'
    logAnalyticsName: 'la${stem}'
    keyVaultResourceId: resourceId('Microsoft.KeyVault/vaults', keyVaultName)
    private: privateNetwork
    imageBuildCompute: privateNetwork ? clusters[0].name : null
    tags: tags
  }
  dependsOn: [keyVault, deployed]
}

module privateEndpoint '../bicep/private-endpoint.bicep' = if (privateNetwork) {
  name: '${stem}-private-endpoint'
  params: {
    name: 'pe${stem}'
    workspaceResourceId: workspaceResourceId
    virtualNetworkResourceId: resourceId('Microsoft.Network/virtualNetworks', virtualNetworkName)
    subnetResourceId: subnetResourceId
    tags: tags
  }
  dependsOn: [workspace, subnetRules]
}

// amlhpc's sbatch runs jobs in this environment unless told otherwise.
resource amlhpcEnvironment 'Microsoft.MachineLearningServices/workspaces/environments/versions@2024-04-01' = if (!privateNetwork) {
  name: '${workspaceName}/amlhpc-ubuntu2204/1'
  properties: {
    image: 'docker.io/hmeiland/amlhpc-ubuntu2204'
    osType: 'Linux'
    autoRebuild: 'OnBaseImageUpdate'
  }
  dependsOn: [workspace]
}

module computeClusters '../bicep/compute-cluster.bicep' = [
  for cluster in clusters: {
    name: '${stem}-cluster-${cluster.name}'
    params: {
      workspaceName: workspaceName
      cluster: cluster
      subnetResourceId: subnetResourceId
      publicIp: !privateNetwork
      tags: tags
    }
    dependsOn: [workspace, subnetRules, privateEndpoint]
  }
]

// A vault takes one change of its access policies at a time.
@batchSize(1)
module clusterRoles '../bicep/cluster-roles.bicep' = [
  for (cluster, index) in clusters: {
    name: '${stem}-roles-${cluster.name}'
    params: {
      principalId: computeClusters[index].outputs.principalId
      storageAccountName: storageAccountName
      keyVaultName: keyVaultName
    }
  }
]

module login '../bicep/compute-instance.bicep' = if (enableLogin && !contains(kept, 'login')) {
  name: '${stem}-login'
  params: {
    workspaceName: workspaceName
    name: loginName
    size: loginSize
    subnetResourceId: subnetResourceId
    creationScript: creationScript
    userObjectId: loginUserObjectId
    sshPublicKey: enableLoginSsh ? loginSshPublicKey : ''
    publicIp: !privateNetwork
    tags: tags
  }
  dependsOn: [workspace, subnetRules, privateEndpoint]
}

module loginFacts '../bicep/compute-instance-lookup.bicep' = if (enableLogin) {
  name: '${stem}-login-facts'
  params: {
    workspaceName: workspaceName
    name: loginName
  }
  dependsOn: [login, workspace]
}

module loginRoles '../bicep/login-roles.bicep' = if (enableLogin) {
  name: '${stem}-login-roles'
  params: {
    principalId: loginFacts.outputs.principalId
    workspaceName: workspaceName
    storageAccountName: storageAccountName
    keyVaultName: keyVaultName
    userObjectId: loginUserObjectId
    // The name that the assignment has in an amlhpc workspace; Azure refuses the same grant under another.
    contributorAssignmentName: leastPrivilege ? '' : guid(loginName, postfix)
  }
  dependsOn: [clusterRoles]
}

module loginRules '../bicep/security-rules.bicep' = if (enableLogin && !contains(kept, 'securityRules')) {
  name: '${stem}-login-rules'
  params: {
    networkSecurityGroupName: securityGroupName
    // A subnet that has another security group is left to `amldask deploy-network`, which can find free priorities.
    securityRules: empty(subnetRules.outputs.skippedSubnetNames)
      ? daskRules(
          workspaceResourceId,
          union(subnetRules.outputs.addresses, {
            instances: [loginFacts.outputs.privateIpAddress]
            ssh: enableLoginSsh && !privateNetwork ? [loginFacts.outputs.privateIpAddress] : []
          }),
          validPorts,
          defaultPriority()
        )
      : []
  }
}

@description('The name of the workspace.')
output workspaceName string = workspaceName

@sealed()
type prefixesType = {
  @description('Required. The address space of the virtual network.')
  virtualNetwork: string

  @description('Required. The subnet of the login instance and the clusters.')
  cluster: string

  @description('Required. The subnet that amlhpc sets aside for Azure NetApp Files.')
  anf: string
}

type keepType = 'keyVault' | 'virtualNetwork' | 'networkSecurityGroup' | 'securityRules' | 'login'
