# Runs one sandbox on a node that has proven its limits.
# The pod is only a client. It is not sandboxed, and with the agent's socket it is root on the node.
apiVersion: batch/v1
kind: Job
metadata:
  name: holdfast-sample
spec:
  ttlSecondsAfterFinished: 600
  backoffLimit: 2
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      nodeSelector:
        sandbox.holdfast.example/ready: "true"
        sandbox.holdfast.example/memory-limit: "true"
        sandbox.holdfast.example/storage-limit: "true"
        sandbox.holdfast.example/strict-egress: "true"
      containers:
        - name: client
          image: registry.example.com/holdfast:0.1.0
          args:
            - run
            - --memory=256Mi
            - --ephemeral-storage=64Mi
            - --allow-domain=example.com
            - curlimages/curl
            - --
            - -sS
            - https://example.com
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          resources:
            requests:
              cpu: 10m
              # For the sandbox, which the scheduler cannot see.
              memory: 272Mi
          volumeMounts:
            - name: agent
              mountPath: /run/holdfast
              readOnly: true
      volumes:
        - name: agent
          hostPath:
            path: /run/holdfast
            type: Directory
