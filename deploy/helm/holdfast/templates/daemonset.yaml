apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: holdfast-loader
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "holdfast.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "holdfast.selector" . | nindent 6 }}
  updateStrategy:
    rollingUpdate:
      maxUnavailable: {{ toJson .Values.maxUnavailable }}
  template:
    metadata:
      labels:
        {{- include "holdfast.selector" . | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      annotations:
        # A pod reads its variables only when it starts, so a change of them must replace it.
        checksum/settings: {{ include (print .Template.BasePath "/settings.yaml") . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: holdfast-agent
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      hostPID: true
      hostNetwork: true
      enableServiceLinks: false
      {{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $field }}
      {{ $field }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      containers:
        - name: loader
          image: {{ include "holdfast.image" . | quote }}
          {{- with .Values.image.pullPolicy }}
          imagePullPolicy: {{ . }}
          {{- end }}
          args: [loader]
          env:
            - name: HOLDFAST_KUBERNETES_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            {{- if .Values.remove }}
            # Not in the ConfigMap, where a loader that merely restarts would find it before its turn.
            - name: HOLDFAST_LOADER_REMOVE
              value: "true"
            {{- end }}
          envFrom:
            - configMapRef:
                name: holdfast-settings
            - secretRef:
                name: {{ .Values.secret.name | quote }}
                optional: true
          securityContext:
            privileged: true
            runAsUser: 0
            readOnlyRootFilesystem: true
          {{- with .Values.resources }}
          resources: {{- toYaml . | nindent 12 }}
          {{- end }}
          # It fails after a rollback, which halts the rollout. There is no liveness probe, because
          # restarting the loader mends no agent.
          readinessProbe:
            httpGet:
              host: 127.0.0.1
              port: 9478
              path: /ready
            timeoutSeconds: 6
