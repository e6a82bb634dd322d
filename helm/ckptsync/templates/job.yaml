{{- define "ckptsync.podTemplate" -}}
{{- $name := .Release.Name -}}
{{- $trainer := .Values.trainer -}}
{{- $isGroup := gt (int .Values.nodes) 1 -}}
{{- $isToy := not (or $trainer.image $trainer.command) -}}
{{- $env := list (dict "name" "RUN_DIR" "value" (clean .Values.runDir)) -}}
{{- if $isGroup -}}
  {{- $env = concat $env (include "ckptsync.rendezvousEnv" . | fromYamlArray) -}}
{{- end -}}
metadata:
  labels:
    {{- merge dict .Values.pod.labels (include "ckptsync.podLabels" . | fromYaml) (include "ckptsync.labels" . | fromYaml) | toYaml | nindent 4 }}
  annotations:
    {{- merge dict .Values.pod.annotations (dict "kubectl.kubernetes.io/default-container" "trainer") | toYaml | nindent 4 }}
spec:
  # A trainer restarted in place would meet its own torn checkpoint, again and again. A new pod runs `resume` first.
  restartPolicy: Never
  terminationGracePeriodSeconds: {{ include "ckptsync.gracePeriodSeconds" . }}
  serviceAccountName: {{ include "ckptsync.serviceAccountName" . | quote }}
  # A Service named after ckptsync would otherwise set CKPTSYNC_* variables.
  enableServiceLinks: false
  securityContext: {{ toJson .Values.pod.securityContext }}
  {{- if $isGroup }}
  subdomain: {{ quote $name }}
  {{- end }}
  {{- with .Values.imagePullSecrets }}
  imagePullSecrets: {{ toJson . }}
  {{- end }}
  {{- with .Values.pod.spec }}
  {{- include "ckptsync.refuseOwnFields" (list "pod.spec" . "restartPolicy terminationGracePeriodSeconds serviceAccountName enableServiceLinks securityContext subdomain imagePullSecrets initContainers containers volumes") }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  initContainers:
    {{- with .Values.pod.initContainers }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
    {{- include "ckptsync.initContainers" . | nindent 4 }}
  containers:
    - name: trainer
      image: {{ $trainer.image | default (include "ckptsync.image" .) | quote }}
      {{- if not $trainer.image }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      {{- end }}
      {{- if $isToy }}
      command: [python, -m, ckptsync.toy, $(RUN_DIR)]
      args: {{ toJson ($trainer.args | default (list "--steps" "3000" "--save-every" "100" "--step-seconds" "0.2")) }}
      {{- else }}
      {{- with $trainer.command }}
      command: {{ toJson . }}
      {{- end }}
      {{- with $trainer.args }}
      args: {{ toJson . }}
      {{- end }}
      {{- end }}
      env:
        {{- include "ckptsync.lastOfEachName" (concat $env $trainer.env) | nindent 8 }}
      {{- with $trainer.envFrom }}
      envFrom: {{ toJson . }}
      {{- end }}
      {{- if $isGroup }}
      livenessProbe:
        {{- include "ckptsync.trainerProbe" . | nindent 8 }}
      {{- end }}
      resources: {{ toJson $trainer.resources }}
      securityContext: {{ toJson $trainer.securityContext }}
      volumeMounts:
        {{- include "ckptsync.trainerMounts" . | nindent 8 }}
        {{- if not (has "/dev/shm" (include "ckptsync.trainerMountPaths" . | fromJsonArray)) }}
        # The default of 64 MB is too small for data loaders and NCCL.
        - {name: shared-memory, mountPath: /dev/shm}
        {{- end }}
        {{- with $trainer.volumeMounts }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  volumes:
    {{- include "ckptsync.volumes" . | nindent 4 }}
    - name: shared-memory
      emptyDir: {medium: Memory}
    {{- with .Values.pod.volumes }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end -}}

{{- define "ckptsync.trainerMountPaths" -}}
{{- $paths := list }}{{ range .Values.trainer.volumeMounts }}{{ $paths = append $paths .mountPath }}{{ end }}{{ toJson $paths -}}
{{- end -}}

{{/* torchrun reads these in place of its flags. */}}
{{- define "ckptsync.rendezvousEnv" -}}
- {name: PET_NNODES, value: "{{ int .Values.nodes }}"}
- name: PET_NODE_RANK
  valueFrom:
    {{- include "ckptsync.rank" . | nindent 4 }}
- {name: PET_MASTER_ADDR, value: "{{ .Release.Name }}-0.{{ .Release.Name }}"}
- {name: PET_MASTER_PORT, value: "29500"}
{{- end -}}

{{- if .Values.job.enabled }}
{{- $name := .Release.Name }}
{{- $template := include "ckptsync.podTemplate" . }}
{{- $digest := $template | fromYaml | toJson | sha256sum | trunc 16 }}
{{- /* A Job under a new name would overlap the old one: Helm creates before it deletes. */}}
{{- if ne $digest (lookup "batch/v1" "Job" .Release.Namespace $name | dig "metadata" "annotations" "ckptsync/pod-digest" $digest) }}
{{- fail (printf "a Job's pods cannot be changed. Stop it with `kubectl delete job %s --namespace %s --cascade=foreground`, which waits for the last uploads, and upgrade again: the new Job resumes the run" $name .Release.Namespace) }}
{{- end }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ quote $name }}
  labels:
    {{- merge dict .Values.job.labels (include "ckptsync.labels" . | fromYaml) | toYaml | nindent 4 }}
  annotations:
    ckptsync/pod-digest: {{ quote $digest }}
spec:
  {{- if gt (int .Values.nodes) 1 }}
  completionMode: Indexed
  completions: {{ int .Values.nodes }}
  parallelism: {{ int .Values.nodes }}
  # Counted for the whole Job, one restart of a large group would use up the retries and earn the longest back-off.
  backoffLimitPerIndex: {{ int .Values.job.backoffLimit }}
  maxFailedIndexes: 0
  {{- else }}
  backoffLimit: {{ int .Values.job.backoffLimit }}
  {{- end }}
  {{- include "ckptsync.jobPolicy" . | nindent 2 }}
  {{- with .Values.job.spec }}
  {{- include "ckptsync.refuseOwnFields" (list "job.spec" . "completionMode completions parallelism backoffLimit backoffLimitPerIndex maxFailedIndexes podReplacementPolicy podFailurePolicy template") }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  template:
    {{- $template | nindent 4 }}
{{- end }}
