metadata name = 'Compute instance'
metadata description = 'The login machine, where schedulers run. It has no idle shutdown, which would not count a scheduler as activity.'

@description('Required. The name of the workspace.')
param workspaceName string

@description('Required. The name of the instance, unique in its region.')
@maxLength(24)
param name string

@description('Required. The VM size.')
param size string

@description('Required. Its subnet.')
param subnetResourceId string

@description('Required. Shell lines that run once, as root, when the instance is created.')
param creationScript string

@description('Optional. The object ID of the person it is for. Without one it belongs to whoever deploys it.')
param userObjectId string = ''

@description('Optional. A user-assigned identity, in place of its own. Without shared keys only such a one mounts the file share.')
param identityResourceId string = ''

@description('Optional. The public key that may log in over SSH. Without one SSH is off.')
param sshPublicKey string = ''

@description('Optional. Whether Azure reaches it through a public IP.')
param publicIp bool = true

@description('Optional. The region.')
param location string = resourceGroup().location

@description('Optional. Tags of the instance.')
param tags object?

resource workspace 'Microsoft.MachineLearningServices/workspaces@2024-04-01' existing = {
  name: workspaceName
}

resource compute 'Microsoft.MachineLearningServices/workspaces/computes@2024-04-01-preview' = {
  parent: workspace
  name: name
  location: location
  tags: tags
  identity: empty(identityResourceId)
    ? { type: 'SystemAssigned' }
    : { type: 'UserAssigned', userAssignedIdentities: { '${identityResourceId}': {} } }
  properties: {
    computeType: 'ComputeInstance'
    computeLocation: location
    disableLocalAuth: empty(sshPublicKey)
    properties: {
      vmSize: size
      subnet: { id: subnetResourceId }
      enableNodePublicIp: publicIp
      applicationSharingPolicy: 'Personal'
      computeInstanceAuthorizationType: 'personal'
      personalComputeInstanceSettings: empty(userObjectId)
        ? null
        : { assignedUser: { objectId: userObjectId, tenantId: subscription().tenantId } }
      // Only the person can turn single sign-on on.
      enableSSO: empty(userObjectId)
      sshSettings: {
        sshPublicAccess: empty(sshPublicKey) ? 'Disabled' : 'Enabled'
        adminPublicKey: empty(sshPublicKey) ? null : sshPublicKey
      }
      setupScripts: {
        scripts: {
          creationScript: { scriptSource: 'inline', scriptData: base64(creationScript) }
        }
      }
    }
  }
}
