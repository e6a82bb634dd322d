# promtool test rules alerts_test.yml
# Each test asks which series of one alert are firing: not before its time, then, and not after the cause is gone.
rule_files: [alerts.yml]
tests:
  - name: lag rises in an outage, and a healthy run beside it stays quiet
    interval: 1m
    input_series:
      - {series: 'ckptsync_lag_seconds{run="cut-off"}', values: 0+60x20 0x10}
      - {series: 'ckptsync_lag_seconds{run="healthy"}', values: 0 40 0 40 0x26}
    promql_expr_test:
      - {eval_time: 11m, expr: &lagging 'count by (run) (ALERTS{alertname="CkptsyncLagging", alertstate="firing"})'}
      - {eval_time: 12m, expr: *lagging, exp_samples: [{labels: '{run="cut-off"}', value: 1}]}
      - {eval_time: 21m, expr: *lagging}

  - name: commits stop, or never begin
    interval: 1m
    input_series:
      - {series: 'ckptsync_lag_seconds{run="stalled"}', values: 0x200}
      - {series: 'ckptsync_start_timestamp_seconds{run="stalled"}', values: 0x200}
      - {series: 'ckptsync_last_commit_timestamp_seconds{run="stalled"}', values: 600x150 9000x50}
      - {series: 'ckptsync_lag_seconds{run="never-saved"}', values: 0x200}
      - {series: 'ckptsync_start_timestamp_seconds{run="never-saved"}', values: 0x200}
      - {series: 'ckptsync_lag_seconds{run="ended"}', values: 0x10 stale}
      - {series: 'ckptsync_start_timestamp_seconds{run="ended"}', values: 0x10 stale}
    promql_expr_test:
      - {eval_time: 119m, expr: &no-commit 'count by (run) (ALERTS{alertname="CkptsyncNoCommit", alertstate="firing"})'}
      - eval_time: 135m
        expr: *no-commit
        exp_samples: [{labels: '{run="stalled"}', value: 1}, {labels: '{run="never-saved"}', value: 1}]
      - {eval_time: 155m, expr: *no-commit, exp_samples: [{labels: '{run="never-saved"}', value: 1}]}

  - name: a run resumed after a week is given time, but its new pods are not given more
    interval: 1m
    input_series:
      - {series: 'ckptsync_lag_seconds{run="a", pod="1"}', values: 0x70 stale}
      - {series: 'ckptsync_start_timestamp_seconds{run="a", pod="1"}', values: 0x70 stale}
      - {series: 'ckptsync_last_commit_timestamp_seconds{run="a", pod="1"}', values: -604800x70 stale}
      - {series: 'ckptsync_lag_seconds{run="a", pod="2"}', values: _x75 0x70}
      - {series: 'ckptsync_start_timestamp_seconds{run="a", pod="2"}', values: _x75 4500x70}
      - {series: 'ckptsync_last_commit_timestamp_seconds{run="a", pod="2"}', values: _x75 -604800x70}
    promql_expr_test:
      - {eval_time: 60m, expr: *no-commit}
      - {eval_time: 125m, expr: *no-commit, exp_samples: [{labels: '{run="a"}', value: 1}]}

  - name: a torn checkpoint stays, while a slow save ends
    interval: 1m
    input_series:
      - {series: 'ckptsync_unfinished_checkpoints{run="torn"}', values: 1x40 0x5}
      - {series: 'ckptsync_unfinished_checkpoints{run="slow"}', values: 1x20 0 1x20}
    promql_expr_test:
      - eval_time: 29m
        expr: &unfinished count by (run) (ALERTS{alertname="CkptsyncUnfinishedCheckpoint", alertstate="firing"})
      - {eval_time: 35m, expr: *unfinished, exp_samples: [{labels: '{run="torn"}', value: 1}]}
      - {eval_time: 42m, expr: *unfinished}

  - name: one skip is reported for an hour, with its reason
    interval: 1m
    input_series:
      - {series: 'ckptsync_checkpoints_skipped_total{run="a", reason="pin_budget"}', values: 0x9 1x70}
      - {series: 'ckptsync_checkpoints_skipped_total{run="a", reason="deleted"}', values: 0x80}
    promql_expr_test:
      - {eval_time: 9m, expr: &skipping 'count by (reason) (ALERTS{alertname="CkptsyncSkipping", alertstate="firing"})'}
      - {eval_time: 60m, expr: *skipping, exp_samples: [{labels: '{reason="pin_budget"}', value: 1}]}
      - {eval_time: 72m, expr: *skipping}

  - name: a node stays away, while another run's is only slow
    interval: 1m
    input_series:
      - {series: 'ckptsync_missing_nodes{run="broken"}', values: 1x15 0x5}
      - {series: 'ckptsync_missing_nodes{run="slow"}', values: 3x5 0 3x5 0x8}
    promql_expr_test:
      - {eval_time: 9m, expr: &missing 'count by (run) (ALERTS{alertname="CkptsyncNodeMissing", alertstate="firing"})'}
      - {eval_time: 12m, expr: *missing, exp_samples: [{labels: '{run="broken"}', value: 1}]}
      - {eval_time: 17m, expr: *missing}

  - name: a store that fails, and not one that says "not found" or fails now and then
    interval: 1m
    input_series:
      - {series: 'ckptsync_store_requests_total{run="failing", op="put", outcome="error"}', values: 0+10x15 150x15}
      - {series: 'ckptsync_store_requests_total{run="failing", op="put", outcome="ok"}', values: 0+10x30}
      - {series: 'ckptsync_store_requests_total{run="healthy", op="put", outcome="error"}', values: 0+1x30}
      - {series: 'ckptsync_store_requests_total{run="healthy", op="get", outcome="not_found"}', values: 0+100x30}
    promql_expr_test:
      - {eval_time: 4m, expr: &errors 'count by (run) (ALERTS{alertname="CkptsyncStoreErrors", alertstate="firing"})'}
      - {eval_time: 10m, expr: *errors, exp_samples: [{labels: '{run="failing"}', value: 1}]}
      - {eval_time: 22m, expr: *errors}

  - name: a sidecar that stays down, and not one that restarts
    interval: 1m
    input_series:
      - {series: 'up{job="ckptsync", run="dead"}', values: 1 0x9 1x5}
      - {series: 'up{job="ckptsync", run="restarted"}', values: 1x3 0 0 1x9}
      - {series: 'up{job="another", run="other"}', values: 0x15}
    promql_expr_test:
      - {eval_time: 3m, expr: &down 'count by (run) (ALERTS{alertname="CkptsyncDown", alertstate="firing"})'}
      - {eval_time: 5m, expr: *down, exp_samples: [{labels: '{run="dead"}', value: 1}]}
      - {eval_time: 12m, expr: *down}

  - name: a pod that goes while it is behind, and not one that had caught up
    interval: 1m
    input_series:
      - {series: 'ckptsync_lag_seconds{run="lost"}', values: 0+60x15 stale}
      - {series: 'ckptsync_lag_seconds{run="drained"}', values: 0+60x14 0 stale}
    promql_expr_test:
      - {eval_time: 14m, expr: &gone 'count by (run) (ALERTS{alertname="CkptsyncGoneWhileBehind", alertstate="firing"})'}
      - {eval_time: 18m, expr: *gone, exp_samples: [{labels: '{run="lost"}', value: 1}]}
      - {eval_time: 47m, expr: *gone}

  - name: the step goes backwards, until the run is rolled back to the higher one
    interval: 1m
    input_series:
      - {series: 'ckptsync_steps_behind{run="restarted"}', values: 0x4 8990x5 0x5}
    promql_expr_test:
      - {eval_time: 4m, expr: &went-back 'count by (run) (ALERTS{alertname="CkptsyncStepWentBack", alertstate="firing"})'}
      - {eval_time: 5m, expr: *went-back, exp_samples: [{labels: '{run="restarted"}', value: 1}]}
      - {eval_time: 12m, expr: *went-back}

  - name: a run diverges, which both of its nodes report, until it is resumed from a healthy checkpoint
    interval: 1m
    input_series:
      - {series: 'ckptsync_unhealthy{run="diverged", pod="0"}', values: 0x4 1x5 0x5}
      - {series: 'ckptsync_unhealthy{run="diverged", pod="1"}', values: 0x4 1x5 0x5}
    promql_expr_test:
      - eval_time: 4m
        expr: &unhealthy 'count by (run) (ALERTS{alertname="CkptsyncUnhealthyCheckpoint", alertstate="firing"})'
      - {eval_time: 5m, expr: *unhealthy, exp_samples: [{labels: '{run="diverged"}', value: 1}]}
      - {eval_time: 12m, expr: *unhealthy}
