apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: holdfast-loader
spec:
  selector:
    matchLabels:
      app.kubernetes.io/component: loader
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 1
  template:
    metadata:
      labels:
        app.kubernetes.io/component: loader
    spec:
      serviceAccountName: holdfast-agent
      # The agent's token ends with this pod, so it must not be the one to make room.
      priorityClassName: system-node-critical
      hostPID: true
      hostNetwork: true
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      containers:
        - name: loader
          image: registry.example.com/holdfast:0.1.0
          args: [loader]
          env:
            - name: HOLDFAST_KUBERNETES_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          envFrom:
            - configMapRef:
                name: holdfast-settings
            # Yours to make, with keys such as HOLDFAST_IMAGES_AUTH.
            - secretRef:
                name: holdfast-secrets
                optional: true
          securityContext:
            privileged: true
            runAsUser: 0
            readOnlyRootFilesystem: true
          resources:
            requests:
              cpu: 10m
              memory: 32Mi
            limits:
              memory: 128Mi
          # It fails after a rollback, which halts the rollout. There is no liveness probe, because
          # restarting the loader mends no agent.
          readinessProbe:
            httpGet:
              host: 127.0.0.1
              port: 9478
              path: /ready
            timeoutSeconds: 6
