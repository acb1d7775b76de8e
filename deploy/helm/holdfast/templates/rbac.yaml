apiVersion: v1
kind: ServiceAccount
metadata:
  # own-node-only.yaml knows the account by this part of its name.
  name: holdfast-agent
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "holdfast.labels" . | nindent 4 }}
  {{- with .Values.serviceAccountAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: holdfast-agent
  labels: {{- include "holdfast.labels" . | nindent 4 }}
rules:
  # This subresource takes labels as well as conditions, and leaves taints and the rest of the spec alone.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [get, patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: holdfast-agent
  labels: {{- include "holdfast.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: holdfast-agent
subjects:
  - kind: ServiceAccount
    name: holdfast-agent
    namespace: {{ .Release.Namespace | quote }}
