{{/* Names do not vary with the release, because a node has one agent. They are the kustomize base's. */}}
{{- define "holdfast.labels" -}}
app.kubernetes.io/name: holdfast
{{- end }}

{{- define "holdfast.selector" -}}
app.kubernetes.io/component: loader
{{ include "holdfast.labels" . }}
{{- end }}

{{- define "holdfast.image" -}}
{{- if .Values.image.digest -}}
{{ .Values.image.repository }}@{{ .Values.image.digest }}
{{- else -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end -}}
{{- end }}

{{- define "holdfast.settings" -}}
{{- $all := dict -}}
{{- range $name, $value := .Values.settings -}}
{{- /* toString would write 4000000 as 4e+06. */ -}}
{{- $_ := set $all $name (kindIs "string" $value | ternary $value (toJson $value)) -}}
{{- end -}}
{{- if ne .Values.extensionDomain "holdfast.example" -}}
{{- $_ := set $all "HOLDFAST_EXTENSION_DOMAIN" .Values.extensionDomain -}}
{{- end -}}
{{- toYaml $all -}}
{{- end }}
