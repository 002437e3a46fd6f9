metadata name = 'Key vault grants'
metadata description = 'Adds grants on secrets, in the permission model that the vault uses. Other grants stay.'

@description('Required. The name of the vault.')
param keyVaultName string

@description('Required. Whether the vault uses roles, and not access policies.')
param usesRoles bool

@description('Required. Who gets what.')
param grants grantType[]

var roles = loadJsonContent('roles.json')
var roleOf = { read: roles.keyVaultSecretsUser, write: roles.keyVaultSecretsOfficer }
var permissionsOf = { read: ['get'], write: ['get', 'list', 'set', 'delete', 'purge', 'recover'] }

resource vault 'Microsoft.KeyVault/vaults@2023-07-01' existing = {
  name: keyVaultName
}

// The name `add` makes Azure merge these policies with those that the vault has.
resource policies 'Microsoft.KeyVault/vaults/accessPolicies@2023-07-01' = if (!usesRoles) {
  parent: vault
  name: 'add'
  properties: {
    accessPolicies: [
      for grant in grants: {
        tenantId: subscription().tenantId
        objectId: grant.principalId
        permissions: { secrets: permissionsOf[grant.access] }
      }
    ]
  }
}

resource assignments 'Microsoft.Authorization/roleAssignments@2022-04-01' = [
  for grant in grants: if (usesRoles) {
    scope: vault
    name: guid(vault.id, grant.principalId, roleOf[grant.access])
    properties: {
      roleDefinitionId: subscriptionResourceId('Microsoft.Authorization/roleDefinitions', roleOf[grant.access])
      principalId: grant.principalId
      principalType: grant.principalType
    }
  }
]

type grantType = {
  @description('Required. The object ID of the identity or person.')
  principalId: string

  @description('Required. What kind of principal it is.')
  principalType: 'ServicePrincipal' | 'User'

  @description('Required. Whether it only gets secrets, or also sets and deletes them.')
  access: 'read' | 'write'
}
