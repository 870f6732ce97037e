# A job on two nodes, with the coordinator inside pod 0. It needs the secret elaunch-token and a ReadWriteMany
# claim named checkpoints; see docs/guides/clusters.md.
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
  backoffLimit: 6
  podReplacementPolicy: Failed # the old pod gives up its rank before the new one claims it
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
        app: train
    spec:
      subdomain: train
      restartPolicy: Never
      terminationGracePeriodSeconds: 120 # more than --shutdown-timeout, so that elaunch ends the workers itself
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
      containers:
        - name: elaunch
          image: elaunch-example # built from deploy/Dockerfile
          args:
            - --nnodes=2
            - --master-addr=train-0.train
            - --nproc-per-node=2
            - --max-restarts=3
            - --shutdown-timeout=100
            - --token-file=/secrets/token
            - --metrics-port=9400
            - --metrics-addr=0.0.0.0 # probes come from outside the pod
            - examples/train_ddp.py
            - --checkpoint=/checkpoints/train.pt
          env:
            - name: PET_NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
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
