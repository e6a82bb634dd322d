# One node, with ckptsync as a native sidecar (Kubernetes 1.29 or later). Change the destination and the trainer.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  podReplacementPolicy: Failed # The next pod waits for the last one's uploads.
  podFailurePolicy:
    rules:
      - action: Ignore # A preemption costs no retry.
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: FailJob # Wrong settings, or a damaged run.
        onExitCodes: {containerName: ckptsync-resume, operator: In, values: [2, 6]}
  template:
    metadata:
      labels:
        ckptsync/run: train
    spec:
      restartPolicy: Never # Only a new pod's `resume` moves a torn checkpoint aside.
      terminationGracePeriodSeconds: 375 # 60 s for the trainer, then the drain and its verdict.
      securityContext: # One user for all, or ckptsync could not read the trainer's files.
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: ckptsync-resume
          args: [resume, /data/run]
          image: &image ckptsync:0.1.0
          env: &env
            - {name: CKPTSYNC_DEST, value: "s3://my-bucket/runs/train"}
            - {name: CKPTSYNC_METRICS, value: ":9753"}
            - {name: CKPTSYNC_DRAIN_TIMEOUT, value: "300"}
            - {name: CKPTSYNC_VERDICT_FILE, value: /dev/termination-log}
          envFrom: &credentials # Not needed with a workload identity.
            - secretRef: {name: ckptsync-credentials, optional: true}
          volumeMounts: &mounts
            - {name: data, mountPath: /data}
          resources: &resources
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext: &locked
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
        - name: ckptsync
          args: [watch, /data/run]
          restartPolicy: Always # A native sidecar: it gets SIGTERM only after the trainer has exited.
          image: *image
          env: *env
          envFrom: *credentials
          volumeMounts: *mounts
          resources: *resources
          securityContext: *locked
          ports:
            - {name: ckptsync, containerPort: 9753}
          startupProbe:
            httpGet: {path: /readyz, port: ckptsync}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 900
          livenessProbe:
            httpGet: {path: /healthz, port: ckptsync}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
      containers:
        - name: trainer # Yours goes here. If it stops early on SIGTERM, it must not exit 0.
          image: *image
          command: [python, -m, ckptsync.toy, /data/run]
          args: [--steps, "3000", --save-every, "100", --step-seconds, "0.2"]
          volumeMounts: *mounts
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        - {name: data, emptyDir: {}}
