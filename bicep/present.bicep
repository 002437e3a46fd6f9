metadata name = 'Present state'
metadata description = 'What `amldask deploy-workspace` tells the template about resources that exist, since a template cannot look.'

@export()
@description('What a resource has now. Writing the resource would drop it.')
@sealed()
type resourceType = {
  @description('Optional. Its tags.')
  tags: object?

  @description('Optional. The name of its SKU.')
  sku: string?

  @description('Optional. The properties that restrict it.')
  properties: object?
}

@export()
@description('The names in use, the roles assigned, and the resources that exist.')
@sealed()
type presentType = {
  @description('Optional. What follows the two letters of each resource name.')
  stem: string?

  @description('Optional. The name of the login instance.')
  loginName: string?

  @description('Optional. Whether role assignments have the names that amlhpc\'s template gives them.')
  amlhpcRoles: bool?

  @description('Optional. The role assignments that exist, each as scope|principal|role in lower case.')
  grants: string[]?

  @description('Optional. The workspace.')
  workspace: resourceType?

  @description('Optional. The resource IDs of the user-assigned identities that others gave the workspace.')
  identities: string[]?

  @description('Optional. The tags of the workspace that hold its ceilings.')
  ceilings: object?

  @description('Optional. The storage account.')
  storageAccount: resourceType?

  @description('Optional. The container registry.')
  registry: resourceType?

  @description('Optional. The Log Analytics workspace.')
  logAnalytics: resourceType?

  @description('Optional. The Application Insights component.')
  applicationInsights: resourceType?

  @description('Optional. The key vault, if it is to be written again.')
  keyVault: resourceType?
}
