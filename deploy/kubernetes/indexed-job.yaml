# A job on two nodes that needs no etcd: the coordinator starts in pod 0. It needs lost-pods.yaml, the secret
# elaunch-token and a ReadWriteMany claim named checkpoints; see docs/guides/clusters.md.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true # pod 0's name must resolve while the job forms
  selector:
    app: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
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
        app: train
        launcher: elaunch # for lost-pods.yaml
    spec:
      subdomain: train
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
            - --nnodes=2
            - --rdzv-backend=c10d # static would refuse the replacement of a pod that has outlived its kubelet
            - --rdzv-endpoint=train-0.train:29400
            - --rdzv-conf=join_timeout=1800 # Kubernetes may wait 10 minutes before it replaces a pod
            - --nproc-per-node=2
            - --max-restarts=3
            - --shutdown-timeout=100
            - --token-file=/secrets/token
            - --checkpoint-dir=/checkpoints/train
            - --log-dir=/checkpoints/train-logs # Kubernetes drops the logs of a pod that it deletes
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
            - name: PET_NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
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
