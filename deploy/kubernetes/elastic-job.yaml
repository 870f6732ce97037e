# A job that runs on 2 to 8 nodes and outlives any of them. It needs etcd.yaml, lost-pods.yaml, the secret
# elaunch-token and a ReadWriteMany claim named checkpoints; see docs/guides/clusters.md. To resize it:
#
#     kubectl patch job elastic --patch '{"spec": {"parallelism": 6, "completions": 6}}'
apiVersion: batch/v1
kind: Job
metadata:
  name: elastic
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  successPolicy: # elaunch exits with 0 only when the whole job has succeeded, so a late pod has nothing to join
    rules:
      - succeededCount: 1
  backoffLimitPerIndex: 6
  maxFailedIndexes: 0
  podFailurePolicy:
    rules:
      - action: Ignore # an eviction, a preemption or a dead node
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
      - action: Ignore # --time-limit, or a fault outside the script
        onExitCodes: {containerName: elaunch, operator: In, values: [75]}
      - action: Count # a reboot (-1, 255), a start error (128), a lack of memory (137) or a deleted pod (143)
        onExitCodes: {containerName: elaunch, operator: In, values: [-1, 128, 137, 143, 255]}
      - action: FailJob # elaunch has spent its restarts, so another pod would not help
        onExitCodes: {containerName: elaunch, operator: NotIn, values: [0]}
  template:
    metadata:
      labels:
        app: elastic
        launcher: elaunch # for lost-pods.yaml
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 120 # more than --shutdown-timeout, so that elaunch ends the workers itself
      tolerations: # the default is to wait 300 s for a dead node
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch # or each new pod would first visit every file of the claim
      containers:
        - name: elaunch
          image: elaunch-example # built from deploy/Dockerfile
          args:
            - --nnodes=2:8
            - --rdzv-backend=etcd
            - --rdzv-endpoint=etcd:2379
            - --rdzv-conf=join_timeout=1800 # Kubernetes may wait 10 minutes before it replaces a pod
            - --nproc-per-node=2
            - --max-restarts=3
            - --shutdown-timeout=100
            - --token-file=/secrets/token
            - --checkpoint-dir=/checkpoints/elastic
            - --log-dir=/checkpoints/elastic-logs # Kubernetes drops the logs of a pod that it deletes
            - --metrics-port=9400
            - --metrics-addr=0.0.0.0 # probes come from outside the pod
            - examples/elastic_ddp.py
          env:
            - name: PET_RDZV_ID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
            - name: PET_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
          terminationMessagePolicy: FallbackToLogsOnError # kubectl describe pod shows the root cause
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
