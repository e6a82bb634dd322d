# job.yaml again, in a cluster where the chart's injection is installed.
apiVersion: batch/v1
kind: Job
metadata:
  name: train-injected
spec:
  podFailurePolicy:
    rules:
      - action: Ignore # A preemption costs no retry.
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
  template:
    metadata:
      annotations:
        ckptsync/run-dir: /data/run
        ckptsync/destination: s3://my-bucket/runs/train-injected
    spec:
      restartPolicy: Never
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer # Yours goes here. If it stops early on SIGTERM, it must not exit 0.
          image: ckptsync:0.1.0
          command: [python, -m, ckptsync.toy, /data/run]
          args: [--steps, "3000", --save-every, "100", --step-seconds, "0.2"]
          envFrom: # ckptsync gets the trainer's variables.
            - secretRef: {name: ckptsync-credentials, optional: true}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
