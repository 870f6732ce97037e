"""A small client for etcd's v3 JSON gateway, under both the rendezvous and `EtcdStore`."""
