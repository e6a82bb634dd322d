# Two nodes, each with its own disk, that stop and resume together. Needs the JobSet controller.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: train-group
spec:
  failurePolicy:
    maxRestarts: 6
    restartStrategy: BlockingRecreate # The next pods wait for the last ones' uploads.
    rules:
      - name: preempted
        action: RestartJobSetAndIgnoreMaxRestarts
        onJobFailureReasons: [PodFailurePolicy]
  replicatedJobs:
    - name: node
      replicas: 1 # With more, the completion index would not be a rank.
      template:
        spec:
          completionMode: Indexed
          completions: 2
          parallelism: 2
          backoffLimit: 0 # Any pod's failure fails the Job, and the JobSet then restarts every node.
          podFailurePolicy:
            rules:
              - action: FailJob # Gives a preemption a reason of its own, for the rule above.
                onPodConditions: [{type: DisruptionTarget, status: "True"}]
          template:
            metadata:
              labels:
                ckptsync/run: train-group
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
                    - {name: CKPTSYNC_DEST, value: "s3://my-bucket/runs/train-group"}
                    - {name: CKPTSYNC_METRICS, value: ":9753"}
                    - {name: CKPTSYNC_DRAIN_TIMEOUT, value: "300"}
                    - {name: CKPTSYNC_VERDICT_FILE, value: /dev/termination-log}
                    - {name: CKPTSYNC_NODES, value: "2"} # The same as completions.
                    - name: CKPTSYNC_NODE_RANK
                      valueFrom:
                        fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
                    - {name: CKPTSYNC_JOIN_TIMEOUT, value: 30m}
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
