# Read by scripts/check-bicep. Each waiver has its reason.
framework: [arm]
skip-download: true
compact: true
quiet: true
skip-check:
  # The vault, storage account and registry keep their public endpoints, which demand a sign-in. The workspace's
  # own service, the studio and amlhpc's commands use them, and closing them on an amlhpc workspace would cut
  # those off. The platform guide lists this among the limits of the hardened parameters.
  - CKV_AZURE_35 # storage denies by default
  - CKV_AZURE_109 # vault firewall
  - CKV_AZURE_139 # registry without public access, which also takes the Premium tier
  - CKV_AZURE_189 # vault without public access
  # Trusted services are an exception to a storage firewall, and there is none.
  - CKV_AZURE_36
  # Purge protection can never be turned off, and vault names here derive from the resource group: a deleted
  # workspace could not be made again for 90 days. Soft delete is on, and amldask stores only short-lived keys.
  - CKV_AZURE_42
  - CKV_AZURE_110
  # Quarantine holds each pushed image until a scanner releases it, so no environment build could be used.
  - CKV_AZURE_166
  # It looks for an outbound rule of a managed virtual network, which Dask cannot use. The hardened parameters
  # give the workspace a private endpoint in its own network.
  - CKV_AZURE_243
