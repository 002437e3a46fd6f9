metadata name = 'Workspace'
metadata description = 'An Azure Machine Learning workspace with its storage, registry and monitoring.'

import { presentType } from 'present.bicep'

@description('Required. The name of the workspace.')
param name string

@description('Required. The name of its storage account.')
param storageAccountName string

@description('Required. The name of its container registry.')
param containerRegistryName string

@description('Required. The name of its Application Insights component.')
param applicationInsightsName string

@description('Required. The name of the Log Analytics workspace behind that component.')
param logAnalyticsName string

@description('Required. Its key vault.')
param keyVaultResourceId string

@description('Optional. Whether the workspace answers only through private endpoints.')
param private bool = false

@description('Optional. Whether its storage account and registry do too.')
param privateDependencies bool = false

@description('Optional. Whether the storage account takes its keys, and not only identities.')
param sharedKeys bool = true

@description('Optional. The redundancy of the storage account.')
param redundancy string?

@description('Optional. What its resources have now, and keep.')
param present presentType = {}

@description('Optional. Tags of the workspace alone.')
param workspaceTags object = {}

@description('Optional. The cluster that builds images. A private workspace needs one.')
param imageBuildCompute string?

@description('Optional. The resource ID of the user-assigned identity that serverless nodes have.')
param serverlessIdentityResourceId string?

@description('Optional. The subnet of serverless nodes, without which they cannot reach a private workspace.')
param serverlessSubnetResourceId string?

@description('Optional. The region.')
param location string = resourceGroup().location

@description('Optional. Tags of every resource.')
param tags object = {}

var storage = present.?storageAccount.?properties ?? {}
var identities = concat(serverlessIdentityResourceId == null ? [] : [serverlessIdentityResourceId!], present.?identities ?? [])
var serverless = present.?workspace.?properties.?serverlessComputeSettings

resource storageAccount 'Microsoft.Storage/storageAccounts@2023-01-01' = {
  name: storageAccountName
  location: location
  tags: union(present.?storageAccount.?tags ?? {}, tags)
  kind: 'StorageV2'
  sku: { name: present.?storageAccount.?sku ?? 'Standard_${redundancy ?? 'RAGRS'}' }
  properties: {
    ...storage
    allowBlobPublicAccess: false
    minimumTlsVersion: 'TLS1_2'
    supportsHttpsTrafficOnly: true
    allowSharedKeyAccess: sharedKeys ? storage.?allowSharedKeyAccess : false
    publicNetworkAccess: privateDependencies ? 'Disabled' : storage.?publicNetworkAccess
    networkAcls: privateDependencies
      ? union({ bypass: 'AzureServices' }, storage.?networkAcls ?? {}, { defaultAction: 'Deny' })
      : storage.?networkAcls
  }
}

resource containerRegistry 'Microsoft.ContainerRegistry/registries@2023-07-01' = {
  name: containerRegistryName
  location: location
  tags: union(present.?registry.?tags ?? {}, tags)
  // Only Premium takes a private endpoint.
  sku: { name: privateDependencies ? 'Premium' : present.?registry.?sku ?? 'Standard' }
  properties: {
    ...(present.?registry.?properties ?? {})
    adminUserEnabled: false
    publicNetworkAccess: privateDependencies ? 'Disabled' : present.?registry.?properties.?publicNetworkAccess
  }
}

resource logAnalytics 'Microsoft.OperationalInsights/workspaces@2022-10-01' = {
  name: logAnalyticsName
  location: location
  tags: union(present.?logAnalytics.?tags ?? {}, tags)
  properties: {
    sku: { name: 'PerGB2018' }
    retentionInDays: 90
    // The lowest cap that Azure accepts, which is also that of an amlhpc workspace.
    workspaceCapping: { dailyQuotaGb: json('0.023') }
    ...(present.?logAnalytics.?properties ?? {})
  }
}

resource applicationInsights 'Microsoft.Insights/components@2020-02-02' = {
  name: applicationInsightsName
  location: location
  tags: union(present.?applicationInsights.?tags ?? {}, tags)
  kind: 'web'
  properties: {
    Application_Type: 'web'
    WorkspaceResourceId: logAnalytics.id
    ...(present.?applicationInsights.?properties ?? {})
  }
}

// The stable version of this date has no systemDatastoresAuthMode.
resource workspace 'Microsoft.MachineLearningServices/workspaces@2024-04-01-preview' = {
  name: name
  location: location
  tags: union(present.?workspace.?tags ?? {}, tags, workspaceTags)
  identity: empty(identities)
    ? { type: 'SystemAssigned' }
    : { type: 'SystemAssigned,UserAssigned', userAssignedIdentities: toObject(identities, id => id, id => {}) }
  properties: {
    ...(present.?workspace.?properties ?? {})
    friendlyName: name
    applicationInsights: applicationInsights.id
    containerRegistry: containerRegistry.id
    keyVault: keyVaultResourceId
    storageAccount: storageAccount.id
    publicNetworkAccess: private ? 'Disabled' : present.?workspace.?properties.?publicNetworkAccess
    imageBuildCompute: present.?workspace.?properties.?imageBuildCompute ?? imageBuildCompute
    serverlessComputeSettings: serverlessSubnetResourceId != null && empty(serverless.?serverlessComputeCustomSubnet ?? '')
      ? { serverlessComputeCustomSubnet: serverlessSubnetResourceId, serverlessComputeNoPublicIP: true }
      : serverless
    systemDatastoresAuthMode: sharedKeys ? present.?workspace.?properties.?systemDatastoresAuthMode : 'identity'
  }
}

@description('The resource ID of the workspace.')
output resourceId string = workspace.id

@description('The object ID of the identity of the workspace.')
output principalId string = workspace.identity.principalId
