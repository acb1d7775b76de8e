# Four rollouts, two at a time, each in a sandbox of its own. The pods pass the restricted Pod Security level.
apiVersion: batch/v1
kind: Job
metadata:
  name: holdfast-sample
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 2
  backoffLimitPerIndex: 2
  ttlSecondsAfterFinished: 600
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      # A slot proves only the node's required_capabilities, which may be fewer than these.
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
            - --env=ROLLOUT=$(JOB_COMPLETION_INDEX)
            - busybox
            - --
            - sh
            - -c
            - wget -qO /tmp/page http://example.com/ && echo "rollout $ROLLOUT fetched `wc -c </tmp/page` bytes"
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
          resources:
            requests:
              cpu: 10m
              memory: 32Mi
            limits:
              memory: 64Mi
              # One sandbox at a time. The slot stands for the sandbox's memory, and brings the agent's socket.
              holdfast.example/sandbox: 1
