# A job that runs on 2 to 8 nodes and outlives any of them. It needs etcd (see etcd.yaml), the secret
# elaunch-token and a ReadWriteMany claim named checkpoints; see docs/guides/clusters.md. To resize it:
#
#     kubectl patch job elastic --patch '{"spec": {"parallelism": 6}}'
apiVersion: batch/v1
kind: Job
metadata:
  name: elastic
spec:
  parallelism: 4 # without completions, no pod is replaced once one has succeeded
  backoffLimit: 100
  podFailurePolicy:
    rules:
      - action: Ignore # an eviction
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
      - action: Ignore # --time-limit, or a fault outside the script: neither counts against backoffLimit
        onExitCodes: {containerName: elaunch, operator: In, values: [75]}
      - action: FailJob # elaunch has spent its restarts, so another pod would not help
        onExitCodes: {containerName: elaunch, operator: NotIn, values: [137, 143]}
  template:
    metadata:
      labels:
        app: elastic
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 120 # more than --shutdown-timeout, so that elaunch ends the workers itself
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
      containers:
        - name: elaunch
          image: elaunch-example # built from deploy/Dockerfile
          args:
            - --nnodes=2:8
            - --rdzv-backend=etcd
            - --rdzv-endpoint=etcd:2379
            - --nproc-per-node=2
            - --max-restarts=3
            - --shutdown-timeout=100
            - --token-file=/secrets/token
            - --metrics-port=9400
            - --metrics-addr=0.0.0.0 # probes come from outside the pod
            - examples/train_ddp.py
            - --checkpoint=/checkpoints/elastic.pt
          env:
            - name: PET_RDZV_ID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
          ports:
            - name: metrics
              containerPort: 9400
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: "2", memory: 2Gi}
          volumeMounts:
            - {name: token, mountPath: /secrets, readOnly: true}
            - {name: checkpoints, mountPath: /checkpoints}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: token
          secret: {secretName: elaunch-token, defaultMode: 288} # 0440
        - name: checkpoints
          persistentVolumeClaim: {claimName: checkpoints}
        - name: shm # the default of 64 MiB is too small for data loaders and NCCL
          emptyDir: {medium: Memory}
