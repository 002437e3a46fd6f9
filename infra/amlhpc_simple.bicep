metadata name = 'Workspace for Dask'
metadata description = 'A workspace, its network, a login instance and clusters, with Dask\'s ports open to those machines alone. Its names are those of amlhpc\'s template, so it can be deployed over an amlhpc workspace.'

import { clusterType } from '../bicep/compute-cluster.bicep'
import { checkedPorts, checkedPrefixes, daskRules, defaultPorts, defaultPriority, portsType } from '../bicep/dask-rules.bicep'
import { grantKey } from '../bicep/grants.bicep'
import { presentType } from '../bicep/present.bicep'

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

@description('Optional. Whether serverless nodes get an identity with the roles of a cluster, and in a private network the subnet of the clusters. Azure cannot take that identity away again.')
param enableServerless bool = false

@description('Optional. Whether the login instance is AzureML Data Scientist and Reader, as it is unless this is false. False makes it Contributor on the resource group.')
param leastPrivilege bool?

@description('Optional. How the TLS keys of sessions reach nodes. Only `vault` gives anyone a right on a vault. Left out, it is `storage`, unless keyVault.sessionKeysVaultResourceId is given or the workspace was deployed for `vault`.')
param tls ('storage' | 'vault')?

@description('Optional. Whether the computes have no public IPs, and the workspace is reached only through a private endpoint. A network that this template makes gets a NAT gateway.')
param privateNetwork bool = false

@description('Optional. Whether the storage account, vault and registry are also reached only through private endpoints. Implies privateNetwork, and makes the registry Premium.')
param privateDependencies bool = false

@description('Optional. Subnets to use in place of a new network. Implies privateNetwork. They need their own way out, and get Dask\'s rules from `amldask deploy-network`.')
param existingNetwork existingNetworkType?

@description('Optional. The options of the storage account.')
param storage storageType = {}

@description('Optional. The options of the key vault.')
param keyVault keyVaultType = {}

@description('Optional. The Log Analytics workspace that gets the logs of the workspace, storage account, vault and registry.')
param logAnalyticsResourceId string = ''

@description('Optional. The amldask that a new login instance gets, in an environment and a kernel of its own.')
param loginSoftware loginSoftwareType?

@description('Optional. The ports that Dask listens on, in place of those in dask-rules.json.')
param ports portsType?

@description('Optional. The addresses of the network and its subnets.')
param prefixes prefixesType = { virtualNetwork: '10.0.0.0/16', cluster: '10.0.1.0/24', anf: '10.0.2.0/24' }

@description('Optional. What exists already and must not be written again, as that would drop what others added to it. `amldask deploy-workspace` looks and fills this in. Left out, it is the vault and the network if this template was deployed here before.')
param keep keepType[]?

@description('Optional. What the resources have now, and keep. `amldask deploy-workspace` looks and fills this in.')
param present presentType?

@description('Optional. The ceilings of the team, kept as tags of the workspace. One that is left out stays as it is.')
param ceilings ceilingsType = {}

@description('Optional. Tags of every resource.')
param tags object?

// A template cannot ask whether a resource exists, so it leaves a tag on the resource group for its next run.
// The tag's words are the name of the login instance, what was hardened or cannot be undone, and tls.
// amldask 0.1.0 wrote `deployed`.
var groupTags = resourceGroup().?tags ?? {}
var postfix = '${uniqueString(subscription().subscriptionId, resourceGroup().name)}z'
var amlhpcStem = take('${name}${postfix}', 18)
// A long name leaves too little of the hash in amlhpc's stem, and storage accounts and vaults have global names.
var hashedStem = length(name) <= 12
  ? amlhpcStem
  : '${take(name, 10)}${take(uniqueString(subscription().subscriptionId, resourceGroup().name, name), 8)}'
var isOlder = !contains(groupTags, 'amldask-ml${hashedStem}') && (contains(groupTags, 'amldask-ml${amlhpcStem}') || !empty(keep ?? []))
var stem = present.?stem ?? (isOlder ? amlhpcStem : hashedStem)
var workspaceName = 'ml${stem}'
var storageAccountName = 'st${stem}'
var containerRegistryName = 'cr${stem}'
var keyVaultName = 'kv${stem}'
var virtualNetworkName = 'vn${stem}'
var securityGroupName = 'amldask-${virtualNetworkName}-cluster'

var marker = 'amldask-${workspaceName}'
var recorded = split(groupTags[?marker] ?? '', ' ')
var isNew = !contains(groupTags, marker) && empty(keep ?? [])
// The name of an instance is unique in its region, so only a group's first workspace can have amlhpc's.
var isSecond = isNew && !empty(filter(items(groupTags), tag => startsWith(tag.key, 'amldask-ml')))
var firstLoginName = isSecond ? 'login-${uniqueString(postfix, stem)}z' : 'login-${postfix}'
var loginName = present.?loginName ?? (startsWith(recorded[0], 'login-') ? recorded[0] : firstLoginName)

var restricted = leastPrivilege ?? true
var closed = privateDependencies || contains(recorded, 'privateDependencies')
var private = privateNetwork || closed || existingNetwork != null || contains(recorded, 'privateNetwork')
var sharedKeys = (storage.?sharedKeys ?? true) && !contains(recorded, 'noSharedKeys')
// amlhpc's template named two role assignments without their principal, and Azure refuses a second name.
var amlhpcRoles = present.?amlhpcRoles ?? (contains(recorded, 'amlhpcRoles') || (!isNew && !startsWith(recorded[0], 'login-')))
// Before there was a parameter tls, a hardened workspace kept its keys in the vault. Its users' settings still say so.
var predatesTls = contains(groupTags, marker) && !contains(recorded, 'tlsStorage') && !contains(recorded, 'tlsVault')
var hardened = leastPrivilege == true || contains(recorded, 'leastPrivilege') || private
var usedVault = contains(recorded, 'tlsVault') || (predatesTls && hardened)
var usesVault = tls == null ? usedVault || keyVault.?sessionKeysVaultResourceId != null : tls == 'vault'
var namedVaultResourceId = usesVault ? keyVault.?sessionKeysVaultResourceId : null
var serverless = enableServerless || contains(recorded, 'serverless')
var facts = {
  amlhpcRoles: amlhpcRoles
  noSharedKeys: !sharedKeys
  privateDependencies: closed
  privateNetwork: private
  serverless: serverless
  tlsStorage: !usesVault
  tlsVault: usesVault
}
var record = join(concat([loginName], map(filter(items(facts), fact => fact.value), fact => fact.key)), ' ')
var kept = keep ?? (isNew ? [] : concat(['keyVault', 'virtualNetwork'], amlhpcRoles ? ['login'] : []))

var workspaceResourceId = resourceId('Microsoft.MachineLearningServices/workspaces', workspaceName)
var keyVaultResourceId = resourceId('Microsoft.KeyVault/vaults', keyVaultName)
var storageResourceId = resourceId('Microsoft.Storage/storageAccounts', storageAccountName)
var registryResourceId = resourceId('Microsoft.ContainerRegistry/registries', containerRegistryName)
var serverlessIdentityName = 'id${stem}-serverless'
var loginIdentityName = 'id${stem}-login'
var identityType = 'Microsoft.ManagedIdentity/userAssignedIdentities'
var keysVaultResourceId = namedVaultResourceId ?? keyVaultResourceId

var ownNetwork = existingNetwork == null
var networkResourceId = resourceId(
  existingNetwork.?resourceGroupName ?? resourceGroup().name,
  'Microsoft.Network/virtualNetworks',
  existingNetwork.?name ?? virtualNetworkName
)
var clusterSubnetName = existingNetwork.?clusterSubnetName ?? 'cluster'
var createsNetwork = ownNetwork && !contains(kept, 'virtualNetwork')

var validPorts = checkedPorts(ports ?? defaultPorts())
var validPrefixes = checkedPrefixes([prefixes.virtualNetwork, prefixes.cluster, prefixes.anf])

var roleIds = loadJsonContent('../bicep/roles.json')
var dataRoles = concat(['storageBlobDataContributor'], sharedKeys ? [] : ['storageFileDataPrivilegedContributor'])
var targets = {
  workspaceName: workspaceName
  storageAccountName: storageAccountName
  containerRegistryName: containerRegistryName
  granted: present.?grants ?? []
}

// The values travel as base64, so that none is read as shell code.
var creationScript = join(
  [
    'subscription=${subscription().subscriptionId}'
    'requirement=${base64(loginSoftware.?requirement ?? (private ? '' : 'amlhpc==0.7.0'))}'
    'index=${base64(loginSoftware.?indexUrl ?? '')}'
    'name=${loginSoftware == null ? 'amlhpc' : 'amldask'}'
    loadTextContent('../bicep/login-setup.sh')
  ],
  '\n'
)

// The subnet needs its security group, the instance needs the subnet, and some rules need the address of the
// instance. So the rules come in two parts: those that the computes need in order to start, then the rest.
module securityGroup '../bicep/network-security-group.bicep' = if (createsNetwork && !contains(kept, 'networkSecurityGroup')) {
  name: '${stem}-security-group'
  params: {
    name: securityGroupName
    tags: tags ?? {}
  }
}

module anfSecurityGroup '../bicep/network-security-group.bicep' = if (createsNetwork) {
  name: '${stem}-anf-security-group'
  params: {
    name: 'amldask-${virtualNetworkName}-anf'
    tags: tags ?? {}
  }
}

module virtualNetwork '../bicep/virtual-network.bicep' = if (createsNetwork) {
  name: '${stem}-network'
  params: {
    name: virtualNetworkName
    addressPrefix: validPrefixes[0]
    subnets: [
      { name: 'cluster', addressPrefix: validPrefixes[1], networkSecurityGroupName: securityGroupName }
      { name: 'anf', addressPrefix: validPrefixes[2], networkSecurityGroupName: 'amldask-${virtualNetworkName}-anf' }
    ]
    tags: tags
  }
  dependsOn: [securityGroup, anfSecurityGroup]
}

module natGateway '../bicep/nat-gateway.bicep' = if (private && ownNetwork) {
  name: '${stem}-nat-gateway'
  params: {
    name: 'ng${stem}'
    tags: tags
  }
}

module subnet '../bicep/subnet-lookup.bicep' = if (ownNetwork) {
  name: '${stem}-subnet'
  params: {
    virtualNetworkName: virtualNetworkName
    subnetNames: ['cluster']
  }
  dependsOn: [virtualNetwork]
}

module subnetRules '../bicep/dask-subnets.bicep' = if (ownNetwork) {
  name: '${stem}-subnet-rules'
  params: {
    workspaceResourceId: workspaceResourceId
    virtualNetworkName: virtualNetworkName
    subnets: subnet.outputs.subnets
    clusterSubnetNames: ['cluster']
    instanceAddresses: []
    publicIps: !private
    networkSecurityGroupName: securityGroupName
    ports: validPorts
    firstPriority: defaultPriority()
    location: resourceGroup().location
    keepGroup: contains(kept, 'networkSecurityGroup')
    keepRules: contains(kept, 'securityRules')
    natGatewayResourceId: private ? resourceId('Microsoft.Network/natGateways', 'ng${stem}') : ''
    tags: tags ?? {}
  }
  dependsOn: [natGateway]
}

module vault '../bicep/key-vault.bicep' = if (!contains(kept, 'keyVault') || present.?keyVault != null) {
  name: '${stem}-key-vault'
  params: {
    name: keyVaultName
    enableRbacAuthorization: keyVault.?useRoles ?? true
    purgeProtection: keyVault.?purgeProtection ?? false
    private: closed
    present: present.?keyVault ?? {}
    tags: tags ?? {}
  }
}

module keysVault '../bicep/key-vault-lookup.bicep' = {
  name: '${stem}-vault-facts'
  params: {
    keyVaultResourceId: keysVaultResourceId
    shared: toLower(keysVaultResourceId) == toLower(keyVaultResourceId)
  }
  dependsOn: [vault]
}

// The ceilings are recorded on the group too, for a deployment that is not told the workspace's tags.
var ceilingsMarker = 'amldask-ceilings-${workspaceName}'
var keptCeilings = present.?ceilings ?? json(groupTags[?ceilingsMarker] ?? '{}')
var ceilingTags = union(
  keptCeilings,
  ceilings.?maxNodes == null ? {} : { 'amldask-max-nodes': ceilings.?maxNodes == 0 ? 'off' : string(ceilings.?maxNodes) },
  ceilings.?maxLifetime == null ? {} : { 'amldask-max-lifetime': ceilings.?maxLifetime }
)
var records = union(
  groupTags,
  { '${marker}': record },
  empty(ceilingTags) && !contains(groupTags, ceilingsMarker) ? {} : { '${ceilingsMarker}': string(ceilingTags) }
)

resource deployed 'Microsoft.Resources/tags@2023-07-01' = if (groupTags != records) {
  name: 'default'
  properties: {
    tags: records
  }
  dependsOn: [vault, virtualNetwork]
}

// The registry has no admin user, and serverless nodes can have no identity but a user-assigned one of the workspace.
module serverlessIdentity '../bicep/identity.bicep' = if (serverless) {
  name: '${stem}-serverless-identity'
  params: {
    name: serverlessIdentityName
    tags: tags
  }
}

// In a private network, images are built on a cluster with no GPU.
var builders = filter(clusters, cluster => !startsWith(toLower(cluster.size), 'standard_n'))

module workspace '../bicep/workspace.bicep' = {
  name: '${stem}-workspace'
  params: {
    name: workspaceName
    storageAccountName: storageAccountName
    containerRegistryName: containerRegistryName
    applicationInsightsName: 'ai${stem}'
    logAnalyticsName: 'la${stem}'
    keyVaultResourceId: keyVaultResourceId
    private: private
    privateDependencies: closed
    sharedKeys: sharedKeys
    redundancy: storage.?redundancy
    imageBuildCompute: private ? concat(builders, clusters)[0].name : null
    serverlessIdentityResourceId: serverless ? resourceId(identityType, serverlessIdentityName) : null
    serverlessSubnetResourceId: serverless && private ? '${networkResourceId}/subnets/${clusterSubnetName}' : null
    present: present ?? {}
    workspaceTags: union(ceilingTags, namedVaultResourceId == null ? {} : { 'amldask-keys-vault': keysVaultResourceId })
    tags: tags ?? {}
  }
  dependsOn: [vault, deployed, serverlessIdentity, subnetRules]
}

// The registry has no admin user, so image builds push as the workspace.
module workspaceRoles '../bicep/grants.bicep' = if (!amlhpcRoles || present.?grants != null) {
  name: '${stem}-workspace-roles'
  params: {
    principalId: workspace.outputs.principalId
    roles: ['acrPush']
    targets: targets
  }
}

module serverlessRoles '../bicep/grants.bicep' = if (serverless) {
  name: '${stem}-serverless-roles'
  params: {
    principalId: serverlessIdentity.outputs.principalId
    roles: concat(['acrPull'], dataRoles)
    targets: targets
  }
  dependsOn: [workspace]
}

module diagnostics '../bicep/diagnostics.bicep' = if (!empty(logAnalyticsResourceId)) {
  name: '${stem}-diagnostics'
  params: {
    logAnalyticsResourceId: logAnalyticsResourceId
    workspaceName: workspaceName
    storageAccountName: storageAccountName
    containerRegistryName: containerRegistryName
    keyVaultName: keyVaultName
  }
  dependsOn: [workspace]
}

module privateEndpoint '../bicep/private-endpoints.bicep' = if (private) {
  name: '${stem}-private-endpoint'
  params: {
    endpoints: concat(
      [{ name: 'pe${stem}', resourceId: workspaceResourceId, groupId: 'amlworkspace' }],
      closed
        ? [
            { name: 'pe${stem}-blob', resourceId: storageResourceId, groupId: 'blob' }
            { name: 'pe${stem}-file', resourceId: storageResourceId, groupId: 'file' }
            { name: 'pe${stem}-vault', resourceId: keyVaultResourceId, groupId: 'vault' }
            { name: 'pe${stem}-registry', resourceId: registryResourceId, groupId: 'registry' }
          ]
        : []
    )
    virtualNetworkResourceId: networkResourceId
    subnetName: existingNetwork.?endpointSubnetName ?? clusterSubnetName
    createZones: ownNetwork
    zonesResourceGroupId: ownNetwork ? resourceGroup().id : existingNetwork.?dnsZonesResourceGroupId
    tags: tags
  }
  dependsOn: [workspace, subnetRules]
}

// amlhpc's sbatch runs jobs in this environment unless told otherwise.
resource amlhpcEnvironment 'Microsoft.MachineLearningServices/workspaces/environments/versions@2024-04-01' = if (!private) {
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
      subnetResourceId: '${networkResourceId}/subnets/${clusterSubnetName}'
      targets: targets
      dataRoles: dataRoles
      keysVault: keysVault.outputs.vault
      usesVault: usesVault
      publicIp: !private
      tags: tags
    }
    dependsOn: [workspace, subnetRules, privateEndpoint]
  }
]

module userRoles '../bicep/grants.bicep' = if (enableLogin && !empty(loginUserObjectId)) {
  name: '${stem}-user-roles'
  params: {
    principalId: loginUserObjectId
    principalType: 'User'
    roles: concat(['dataScientist'], dataRoles)
    targets: targets
  }
  dependsOn: [workspace]
}

// Without shared keys an instance mounts the file share as it is created, so its identity needs that role before.
var assignsLogin = enableLogin && !contains(kept, 'login') && !sharedKeys

module loginIdentity '../bicep/identity.bicep' = if (assignsLogin) {
  name: '${stem}-login-identity'
  params: {
    name: loginIdentityName
    tags: tags
  }
}

module loginDataRoles '../bicep/grants.bicep' = if (assignsLogin) {
  name: '${stem}-login-data-roles'
  params: {
    principalId: loginIdentity.outputs.principalId
    roles: dataRoles
    targets: targets
  }
  dependsOn: [workspace]
}

module login '../bicep/compute-instance.bicep' = if (enableLogin && !contains(kept, 'login')) {
  name: '${stem}-login'
  params: {
    workspaceName: workspaceName
    name: loginName
    size: loginSize
    subnetResourceId: '${networkResourceId}/subnets/${existingNetwork.?loginSubnetName ?? clusterSubnetName}'
    creationScript: creationScript
    userObjectId: loginUserObjectId
    identityResourceId: assignsLogin ? resourceId(identityType, loginIdentityName) : ''
    sshPublicKey: enableLoginSsh ? loginSshPublicKey : ''
    publicIp: !private
    tags: tags
  }
  dependsOn: [workspace, subnetRules, privateEndpoint, userRoles, loginDataRoles]
}

module loginFacts '../bicep/compute-instance-lookup.bicep' = if (enableLogin) {
  name: '${stem}-login-facts'
  params: {
    workspaceName: workspaceName
    name: loginName
  }
  dependsOn: [login, workspace]
}

var findsContributor = enableLogin && amlhpcRoles && !restricted && present == null

module contributor '../bicep/grant-lookup.bicep' = if (findsContributor) {
  name: '${stem}-contributor'
  params: {
    name: guid(loginName, postfix)
  }
}

module loginRoles '../bicep/grants.bicep' = if (enableLogin) {
  name: '${stem}-login-roles'
  params: {
    principalId: loginFacts.outputs.principalId
    roles: concat(restricted ? ['reader', 'dataScientist'] : ['contributor'], dataRoles)
    targets: union(targets, {
      granted: findsContributor
        ? [grantKey(resourceGroup().id, contributor.outputs.principalId, roleIds.contributor)]
        : targets.granted
    })
  }
}

module loginKeys '../bicep/key-vault-grants.bicep' = if (enableLogin && usesVault) {
  name: '${stem}-login-keys'
  scope: resourceGroup(split(keysVaultResourceId, '/')[2], split(keysVaultResourceId, '/')[4])
  params: {
    vault: keysVault.outputs.vault
    grants: concat(
      [{ principalId: loginFacts.outputs.principalId, principalType: 'ServicePrincipal', access: 'write' }],
      empty(loginUserObjectId) ? [] : [{ principalId: loginUserObjectId, principalType: 'User', access: 'write' }]
    )
    granted: targets.granted
  }
}

module serverlessKeys '../bicep/key-vault-grants.bicep' = if (serverless && usesVault) {
  name: '${stem}-serverless-keys'
  scope: resourceGroup(split(keysVaultResourceId, '/')[2], split(keysVaultResourceId, '/')[4])
  params: {
    vault: keysVault.outputs.vault
    grants: [{ principalId: serverlessIdentity.outputs.principalId, principalType: 'ServicePrincipal', access: 'read' }]
    granted: targets.granted
  }
  dependsOn: [loginKeys]
}

// A vault takes one change of its access policies at a time. These come last, as a cluster may have failed.
@batchSize(1)
module clusterPolicies '../bicep/key-vault-grants.bicep' = [
  for (cluster, index) in clusters: if (usesVault) {
    name: '${stem}-keys-${cluster.name}'
    scope: resourceGroup(split(keysVaultResourceId, '/')[2], split(keysVaultResourceId, '/')[4])
    params: {
      vault: keysVault.outputs.vault
      grants: keysVault.outputs.vault.usesRoles
        ? []
        : [{ principalId: computeClusters[index].outputs.principalId, principalType: 'ServicePrincipal', access: 'read' }]
      granted: []
    }
    dependsOn: [loginKeys, serverlessKeys]
  }
]

module loginRules '../bicep/security-rules.bicep' = if (enableLogin && ownNetwork && !contains(kept, 'securityRules')) {
  name: '${stem}-login-rules'
  params: {
    networkSecurityGroupName: securityGroupName
    // A subnet that has another security group is left to `amldask deploy-network`, which can find free priorities.
    securityRules: empty(subnetRules.outputs.skippedSubnetNames)
      ? daskRules(
          workspaceResourceId,
          union(subnetRules.outputs.addresses, {
            instances: [loginFacts.outputs.privateIpAddress]
            ssh: enableLoginSsh && !private ? [loginFacts.outputs.privateIpAddress] : []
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

@sealed()
type existingNetworkType = {
  @description('Required. The resource group of the virtual network, which is in this subscription and region.')
  @minLength(1)
  resourceGroupName: string

  @description('Required. The name of the virtual network.')
  @minLength(1)
  name: string

  @description('Required. The subnet of the clusters.')
  @minLength(1)
  clusterSubnetName: string

  @description('Optional. The subnet of the login instance, if not that of the clusters.')
  loginSubnetName: string?

  @description('Optional. The subnet of the private endpoints, if not that of the clusters.')
  endpointSubnetName: string?

  @description('Optional. The resource ID of the group that holds the private DNS zones. Leave it out where a policy registers endpoints.')
  dnsZonesResourceGroupId: string?
}

@sealed()
type ceilingsType = {
  @description('Optional. The most nodes that one user may have over all sessions. 0 lifts the ceiling.')
  @minValue(0)
  @maxValue(1000000)
  maxNodes: int?

  @description('Optional. The longest that a job may live, with its unit, such as 12h or 2d. `off` lifts the ceiling.')
  @minLength(2)
  @maxLength(32)
  maxLifetime: string?
}

@sealed()
type storageType = {
  @description('Optional. Whether the account takes its keys. If false, datastores use identities.')
  sharedKeys: bool?

  @description('Optional. The redundancy of a new account, RAGRS unless given.')
  redundancy: ('LRS' | 'ZRS' | 'GRS' | 'GZRS' | 'RAGRS' | 'RAGZRS')?
}

@sealed()
type keyVaultType = {
  @description('Optional. Whether a new vault uses roles, which can hold clusters to session keys, and not access policies. True unless given.')
  useRoles: bool?

  @description('Optional. Whether a deleted vault or secret cannot be purged. Azure cannot turn it off again.')
  purgeProtection: bool?

  @description('Optional. A vault that exists, to hold the TLS keys of sessions, with tls `vault`. The computes then get no right to that of the workspace.')
  sessionKeysVaultResourceId: string?
}

@sealed()
type loginSoftwareType = {
  @description('Required. One version, as pip takes it: amldask==VERSION, or amldask @ the URL of a wheel or commit.')
  requirement: string

  @description('Optional. The package index, with no password in it. Required with amldask==VERSION.')
  indexUrl: string?
}

type keepType = 'keyVault' | 'virtualNetwork' | 'networkSecurityGroup' | 'securityRules' | 'login'
