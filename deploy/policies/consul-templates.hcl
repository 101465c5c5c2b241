# Templates of declared jobs, in addition to consul-node, which lets them read services and nodes.

# Read keys. Narrow the prefix to what the templates use.
key_prefix "" { policy = "read" }
