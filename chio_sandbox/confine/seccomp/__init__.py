"""The back end for hosts with no user namespaces or FUSE: the supervisor makes each call that names something."""
