# docs/kubernetes.md describes these, and values.schema.json refuses any others.

image:
  repository: registry.example.com/holdfast
  # The default is the chart's appVersion. A digest, if there is one, is used instead.
  tag: ""
  digest: ""
  pullPolicy: ""
# As in a pod: [{name: my-login}]
imagePullSecrets: []

# The loader's variables. A change rolls the DaemonSet.
settings:
  HOLDFAST_KUBERNETES_DEVICE_PLUGIN: "true"
  HOLDFAST_LOG_LEVEL: info

# The domain of the Nodes' labels, and of the resource that pods ask for.
extensionDomain: holdfast.example

secret:
  # A Secret with further variables, such as HOLDFAST_IMAGES_AUTH. It need not exist.
  name: holdfast-secrets
  # If this has entries, the chart makes that Secret. They are in base64, which passes through --set whole.
  data: {}

nodeSelector:
  kubernetes.io/os: linux
tolerations: []
affinity: {}

# For the loader only. The agent and its sandboxes run outside the pod.
resources:
  requests:
    cpu: 10m
    memory: 32Mi
  limits:
    memory: 128Mi

# The agent's token ends with the pod, so the pod must not be the one to make room.
priorityClassName: system-node-critical
# How many nodes are upgraded at once: a number, or a share such as 10%.
maxUnavailable: 1

# For a cloud's workload identity.
serviceAccountAnnotations: {}
podLabels: {}
podAnnotations: {}

# With true, each loader kills its node's sandboxes and takes the agent off the node.
remove: false
