apiVersion: v1
kind: ConfigMap
metadata:
  name: holdfast-settings
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "holdfast.labels" . | nindent 4 }}
data: {{- include "holdfast.settings" . | nindent 2 }}
{{- with .Values.secret.data }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $.Values.secret.name | quote }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "holdfast.labels" $ | nindent 4 }}
data: {{- toYaml . | nindent 2 }}
{{- end }}
