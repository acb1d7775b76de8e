{{- if hasPrefix "system-" .Values.priorityClassName }}
# Outside kube-system, GKE admits a pod of this priority only if a quota covers it. The number is no real limit.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: holdfast-critical-pods
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "holdfast.labels" . | nindent 4 }}
spec:
  hard:
    pods: 1G
  scopeSelector:
    matchExpressions:
      - scopeName: PriorityClass
        operator: In
        values: [{{ .Values.priorityClassName | quote }}]
{{- end }}
