# One etcd member without TLS or a lasting disk, to try elastic-job.yaml with. For real work run three members
# with TLS, and never use the etcd behind Kubernetes itself.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: etcd
spec: # Whoever reaches etcd can read and steer its jobs, so only their own pods may.
  podSelector:
    matchLabels:
      app: etcd
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app: elastic
      ports:
        - port: 2379
---
apiVersion: v1
kind: Service
metadata:
  name: etcd
spec:
  selector:
    app: etcd
  ports:
    - {name: client, port: 2379}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: etcd
spec:
  replicas: 1
  strategy:
    type: Recreate # two at once would be two separate clusters
  selector:
    matchLabels:
      app: etcd
  template:
    metadata:
      labels:
        app: etcd
    spec:
      enableServiceLinks: false # etcd would read the service's ETCD_ variables as settings
      containers:
        - name: etcd
          image: quay.io/coreos/etcd:v3.5.17
          command:
            - etcd
            - --data-dir=/data/etcd
            - --listen-client-urls=http://0.0.0.0:2379
            - --advertise-client-urls=http://etcd:2379
            - --auto-compaction-retention=1h
          readinessProbe:
            httpGet: {path: /health, port: 2379}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - name: data
          emptyDir: {}
