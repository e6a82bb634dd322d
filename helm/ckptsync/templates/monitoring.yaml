{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ quote .Release.Name }}
  labels:
    {{- merge dict .Values.podMonitor.labels (include "ckptsync.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  {{- if .Values.destination }}
  selector:
    matchLabels:
      ckptsync/run: {{ dig "ckptsync/run" .Release.Name .Values.pod.labels | quote }}
  {{- else }}
  namespaceSelector:
    any: true
  selector:
    matchExpressions:
      - {key: ckptsync/run, operator: Exists}
  {{- end }}
  podMetricsEndpoints:
    - port: ckptsync
      interval: {{ .Values.podMonitor.interval }}
      relabelings:
        # Nothing listens while `resume` downloads, and that is no outage.
        - {action: keep, sourceLabels: [__meta_kubernetes_pod_phase], regex: Running}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_label_ckptsync_run], targetLabel: run}
        - {action: replace, replacement: ckptsync, targetLabel: job}
{{- end }}

{{- if .Values.prometheusRule.enabled }}
{{- $group := first (.Files.Get "files/alerts.yml" | fromYaml).groups }}
{{- $overrides := deepCopy .Values.prometheusRule.overrides }}
{{- $rules := list }}
{{- $names := list }}
{{- range $group.rules }}
  {{- $override := get $overrides .alert | default dict }}
  {{- $names = append $names .alert }}
  {{- if hasKey $override "above" }}
    {{- if not (regexMatch "> [0-9.]+$" .expr) }}{{ fail (printf "%s has no threshold to replace" .alert) }}{{ end }}
    {{- $_ := set . "expr" (regexReplaceAll "> [0-9.]+$" .expr (printf "> %s" (toJson $override.above))) }}
  {{- end }}
  {{- $_ := mergeOverwrite . (pick $override "for") (dict "labels" (pick $override "severity")) }}
  {{- if dig "enabled" true $override }}{{ $rules = append $rules . }}{{ end }}
{{- end }}
{{- range keys $overrides }}
  {{- if not (has . $names) }}{{ fail (printf "there is no alert %s; the alerts are %s" . (join ", " $names)) }}{{ end }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ quote .Release.Name }}
  labels:
    {{- merge dict .Values.prometheusRule.labels (include "ckptsync.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  groups:
    {{- list (set $group "rules" $rules) | toYaml | nindent 4 }}
{{- end }}

{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ printf "%s-dashboard" .Release.Name | quote }}
  labels:
    {{- merge dict .Values.dashboard.labels (include "ckptsync.labels" . | fromYaml) | toYaml | nindent 4 }}
data:
  ckptsync.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
