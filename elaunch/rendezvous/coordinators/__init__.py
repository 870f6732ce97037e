"""Where agents agree: etcd, or the embedded coordinator."""
