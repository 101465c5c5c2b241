# Consul policy for `--revoke-tokens`, in addition to consul-cluster.hcl. To only report leaked tokens, grant "read".

# Listing and deleting tokens. Consul has no narrower right: this one can also create a token with any policy.
acl = "write"
