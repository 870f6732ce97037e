# Lets Jobs replace the pods of a dead node. Apply it once in each namespace.
#
# A Job with a podFailurePolicy replaces a pod only once it has failed, and only the pod's own node reports that. This
# marks a pod labelled "launcher: elaunch" as failed when it was deleted and its grace period is over. If the pod still
# runs after all, no harm is done: elaunch stops the workers of a node that is cut off, and keeps extra nodes as spares.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: lost-pods
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: lost-pods
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: lost-pods
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: lost-pods}
subjects:
  - {kind: ServiceAccount, name: lost-pods}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: lost-pods
spec:
  replicas: 1
  selector:
    matchLabels:
      app: lost-pods
  template:
    metadata:
      labels:
        app: lost-pods
    spec:
      serviceAccountName: lost-pods
      terminationGracePeriodSeconds: 1 # it has nothing to save
      tolerations: # its own node may be the one that dies
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
      containers:
        - name: lost-pods
          image: python:3.12-slim
          resources:
            requests: {cpu: 10m, memory: 64Mi}
          command: [python, -u, -c]
          args:
            - |
              import json, ssl, time
              from datetime import datetime
              from email.utils import parsedate_to_datetime
              from pathlib import Path
              from urllib.request import Request, urlopen

              account = Path("/var/run/secrets/kubernetes.io/serviceaccount")
              pods = f"https://kubernetes.default.svc/api/v1/namespaces/{(account / 'namespace').read_text()}/pods"
              tls = ssl.create_default_context(cafile=account / "ca.crt")

              def call(method, url, patch=None):
                  """Return the API server's answer, and the time by its clock."""
                  token = (account / "token").read_text()  # Kubernetes renews it.
                  headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/merge-patch+json"}
                  request = Request(url, patch and json.dumps(patch).encode(), headers, method=method)
                  with urlopen(request, timeout=30, context=tls) as reply:
                      return json.load(reply), parsedate_to_datetime(reply.headers["Date"])

              while True:
                  try:
                      found, now = call("GET", f"{pods}?labelSelector=launcher=elaunch")
                      for pod in found["items"]:
                          metadata, ended = pod["metadata"], pod["status"]["phase"] in ("Succeeded", "Failed")
                          deadline = metadata.get("deletionTimestamp")  # This is the end of the grace period.
                          if deadline and not ended and datetime.fromisoformat(deadline) < now:
                              unchanged = {"resourceVersion": metadata["resourceVersion"]}
                              patch = {"metadata": unchanged, "status": {"phase": "Failed"}}
                              call("PATCH", f"{pods}/{metadata['name']}/status", patch)
                              print(f"marked {metadata['name']} as failed")
                  except OSError as error:
                      print(f"trying again after: {error}")
                  time.sleep(10)
