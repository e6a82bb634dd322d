# These rules expect the scrape job to be named `ckptsync`, and a `run` label that all the pods of one run share.
# Each expression ends with its threshold, which the chart's prometheusRule.overrides can replace.
groups:
  - name: ckptsync
    rules:
      - alert: CkptsyncLagging
        expr: ckptsync_lag_seconds > 600
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.run }}: a change has waited {{ $value | humanizeDuration }} to be stored"
          description: >-
            If the pod dies now, that change is lost. The sidecar's log names the cause. If the store is healthy, the
            link is too slow: raise --bwlimit or --workers, or save less often.

      # A run that comes back after a pause is timed from its first start in the last day, not from its old commit.
      # Its later pods do not reset the clock, so a run that is always preempted before it saves is caught.
      - alert: CkptsyncNoCommit
        expr: |-
          time() - max by (namespace, run) (
            ckptsync_last_commit_timestamp_seconds
            or min by (namespace, run) (min_over_time(ckptsync_start_timestamp_seconds[1d]))
              and on (namespace, run) ckptsync_lag_seconds
          ) > 7200
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.run }}: no checkpoint has been committed for {{ $value | humanizeDuration }}"
          description: >-
            Check that the trainer is running and saving. Then run `ckptsync plan RUN_DIR` beside it, which shows
            whether its files are taken for checkpoints.

      - alert: CkptsyncUnfinishedCheckpoint
        expr: ckptsync_unfinished_checkpoints > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.run }}: a checkpoint on disk stays unfinished"
          description: >-
            It will not be committed as it is. `ckptsync plan RUN_DIR` names the file that is missing or cut short. If
            the save is in fact whole, name its last file with --marker.

      - alert: CkptsyncSkipping
        expr: increase(ckptsync_checkpoints_skipped_total[1h]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.run }}: checkpoints were skipped in the last hour ({{ $labels.reason }})"
          description: >-
            The trainer removed or overwrote them before they were stored; the sidecar's log names each. To keep every
            one, save less often, keep more on disk, or give the volume and --pin-budget more room.

      - alert: CkptsyncStepWentBack
        expr: ckptsync_steps_behind > 0
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.run }}: the trainer is saving {{ $value }} steps below where the run had got to"
          description: >-
            It probably did not load its checkpoint: check its resume flag. The higher checkpoint is kept, and
            `ckptsync status DEST` gives the command that goes back to it.

      - alert: CkptsyncUnhealthyCheckpoint
        expr: max by (namespace, run) (ckptsync_unhealthy) > 0
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.run }}: the latest checkpoint is unhealthy, so training has probably diverged"
          description: >-
            `ckptsync status DEST` names the tensor. The last checkpoints before it are kept: stop the trainer, and
            resume with --healthy. If the checkpoint is in fact good, `ckptsync mark --good` says so.

      - alert: CkptsyncNodeMissing
        expr: ckptsync_missing_nodes > 0
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.run }}: commits are waiting for {{ $value }} of the nodes"
          description: >-
            `ckptsync status DEST` names the ranks; read their sidecars' logs. If a node's pod was replaced, restart
            the whole group. If only node 0 saves, set --writers 0.

      - alert: CkptsyncStoreErrors
        expr: |-
          sum without (op, outcome) (rate(ckptsync_store_requests_total{outcome="error"}[5m]))
            / sum without (op, outcome) (rate(ckptsync_store_requests_total[5m])) > 0.1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.run }}: {{ $value | humanizePercentage }} of requests to the store fail"
          description: >-
            Run `ckptsync doctor DEST` in the sidecar's container. It tries the credentials, the permissions and the
            network, and says how to mend what fails.

      - alert: CkptsyncDown
        expr: up{job="ckptsync"} == 0
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.run }}: the sidecar at {{ $labels.instance }} does not answer"
          description: >-
            New checkpoints are probably not being stored. Read the container's last state and log. After OOMKilled,
            raise its memory limit. After exit code 4, another writer has the run: stop this pod.

      # A target that goes away takes its other alerts with it, which would read as a recovery.
      - alert: CkptsyncGoneWhileBehind
        expr: (last_over_time(ckptsync_lag_seconds[30m]) unless ckptsync_lag_seconds) > 300
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.run }}: the sidecar was {{ $value | humanizeDuration }} behind when last seen"
          description: >-
            `ckptsync status DEST` shows what is stored, and the sidecar's verdict if it left one. If the disk still
            exists, `ckptsync sync RUN_DIR DEST` stores the rest.
