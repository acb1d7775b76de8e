apiVersion: v1
kind: Namespace
metadata:
  name: holdfast
  labels:
    # Whoever may create a pod in here is root on the nodes.
    pod-security.kubernetes.io/enforce: privileged
