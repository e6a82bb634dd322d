# One container, for clusters without native sidecars: `run` resumes, watches, starts the trainer and drains.
# The trainer's image needs ckptsync installed. Unlike a sidecar, `run` fails the pod if the last upload fails.
apiVersion: batch/v1
kind: Job
metadata:
  name: train-wrapped
spec:
  # Before 1.29 this may be dropped; `run` then waits up to two minutes for the old pod.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      - action: Ignore # A preemption costs no retry.
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
  template:
    metadata:
      labels:
        ckptsync/run: train-wrapped
    spec:
      restartPolicy: Never # Only a new pod's `resume` moves a torn checkpoint aside.
      terminationGracePeriodSeconds: 375 # 60 s for the trainer, then the drain and its verdict.
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          image: ckptsync:0.1.0
          command: [ckptsync, run, /data/run, --, python, -m, ckptsync.toy, /data/run]
          args: [--steps, "3000", --save-every, "100", --step-seconds, "0.2"]
          env:
            - {name: CKPTSYNC_DEST, value: "s3://my-bucket/runs/train-wrapped"}
            - {name: CKPTSYNC_METRICS, value: ":9753"}
            - {name: CKPTSYNC_GRACE, value: "60"}
            - {name: CKPTSYNC_DRAIN_TIMEOUT, value: "300"}
            - {name: CKPTSYNC_VERDICT_FILE, value: /dev/termination-log}
          envFrom: # Not needed with a workload identity.
            - secretRef: {name: ckptsync-credentials, optional: true}
          ports:
            - {name: ckptsync, containerPort: 9753}
          volumeMounts:
            - {name: data, mountPath: /data}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        - {name: data, emptyDir: {}}
