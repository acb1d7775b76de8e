# Outside kube-system, GKE admits a pod of this priority only if a quota covers it. The number is no real limit.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: holdfast-critical-pods
spec:
  hard:
    pods: 1G
  scopeSelector:
    matchExpressions:
      - scopeName: PriorityClass
        operator: In
        values: [system-node-critical]
