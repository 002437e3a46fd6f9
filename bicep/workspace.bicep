metadata name = 'Workspace'
metadata description = 'An Azure Machine Learning workspace with its storage, registry and monitoring.'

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

@description('Optional. The cluster that builds images. A private workspace needs one, as serverless compute cannot reach it.')
param imageBuildCompute string?

@description('Optional. The region.')
param location string = resourceGroup().location

@description('Optional. Tags of every resource.')
param tags object?

var roles = loadJsonContent('roles.json')

resource storageAccount 'Microsoft.Storage/storageAccounts@2023-01-01' = {
  name: storageAccountName
  location: location
  tags: tags
  kind: 'StorageV2'
  sku: { name: 'Standard_RAGRS' }
  properties: {
    allowBlobPublicAccess: false
    minimumTlsVersion: 'TLS1_2'
    supportsHttpsTrafficOnly: true
  }
}

resource containerRegistry 'Microsoft.ContainerRegistry/registries@2023-07-01' = {
  name: containerRegistryName
  location: location
  tags: tags
  sku: { name: 'Standard' }
  properties: { adminUserEnabled: false }
}

resource logAnalytics 'Microsoft.OperationalInsights/workspaces@2022-10-01' = {
  name: logAnalyticsName
  location: location
  tags: tags
  properties: {
    sku: { name: 'PerGB2018' }
    retentionInDays: 90
    // The lowest cap that Azure accepts, which is also that of an amlhpc workspace.
    workspaceCapping: { dailyQuotaGb: json('0.023') }
  }
}

resource applicationInsights 'Microsoft.Insights/components@2020-02-02' = {
  name: applicationInsightsName
  location: location
  tags: tags
  kind: 'web'
  properties: {
    Application_Type: 'web'
    WorkspaceResourceId: logAnalytics.id
  }
}

resource workspace 'Microsoft.MachineLearningServices/workspaces@2024-04-01' = {
  name: name
  location: location
  tags: tags
  identity: { type: 'SystemAssigned' }
  properties: {
    friendlyName: name
    applicationInsights: applicationInsights.id
    containerRegistry: containerRegistry.id
    keyVault: keyVaultResourceId
    storageAccount: storageAccount.id
    publicNetworkAccess: private ? 'Disabled' : null
    imageBuildCompute: imageBuildCompute
  }
}

// The registry has no admin user, so image builds push as the workspace. Azure refuses the same grant under
// a second name, so the name is derived as in an amlhpc workspace.
resource workspacePushes 'Microsoft.Authorization/roleAssignments@2022-04-01' = {
  scope: containerRegistry
  name: guid(containerRegistry.id, workspace.id, roles.acrPush)
  properties: {
    roleDefinitionId: subscriptionResourceId('Microsoft.Authorization/roleDefinitions', roles.acrPush)
    principalId: workspace.identity.principalId
    principalType: 'ServicePrincipal'
  }
}

@description('The resource ID of the workspace.')
output resourceId string = workspace.id

@description('The object ID of the identity of the workspace.')
output principalId string = workspace.identity.principalId
