{{/*
The pieces of a pod that ckptsync protects. This chart's Job is made of them, and another chart can include them
with `.Subcharts.ckptsync` as the context.
*/}}

{{/* Items for initContainers. They go after any proxy that ckptsync needs. */}}
{{- define "ckptsync.initContainers" -}}
{{- include "ckptsync.checkRun" . -}}
{{- $env := list (dict "name" "CKPTSYNC_DEST" "value" .Values.destination) -}}
{{- if eq (clean .Values.runDir) (clean .Values.volume.mountPath) -}}
  {{- $env = append $env (include "ckptsync.stateEnv" . | fromYaml) -}}
{{- end -}}
{{- $env = append $env (dict "name" "CKPTSYNC_NODES" "value" (toString (int .Values.nodes))) -}}
{{- if gt (int .Values.nodes) 1 -}}
  {{- $env = append $env (dict "name" "CKPTSYNC_NODE_RANK" "valueFrom" (include "ckptsync.rank" . | fromYaml)) -}}
  {{- $env = concat $env (include "ckptsync.groupEnv" . | fromYamlArray) -}}
{{- end -}}
{{- $user := pick .Values.trainer.securityContext "runAsUser" "runAsGroup" "runAsNonRoot" -}}
{{- $containers := include "ckptsync.containers" . | fromYamlArray -}}
{{- range $containers -}}
  {{- $_ := set . "args" (append .args (clean $.Values.runDir)) -}}
  {{- $_ = set . "env" (include "ckptsync.lastOfEachName" (concat $env .env) | fromYamlArray) -}}
  {{- $_ = set . "volumeMounts" (prepend .volumeMounts (dict "name" "data" "mountPath" $.Values.volume.mountPath)) -}}
  {{- $_ = mergeOverwrite .securityContext $user -}}
{{- end -}}
{{- toYaml $containers -}}
{{- end -}}

{{/* Items for volumes. */}}
{{- define "ckptsync.volumes" -}}
- name: data
  {{- toYaml (.Values.volume.source | default (dict "emptyDir" dict)) | nindent 2 }}
{{ include "ckptsync.ownVolumes" . }}
{{- end -}}

{{/* Items for the trainer's volumeMounts. */}}
{{- define "ckptsync.trainerMounts" -}}
- name: data
  mountPath: {{ quote .Values.volume.mountPath }}
{{- if gt (int .Values.nodes) 1 }}
- {{ include "ckptsync.fenceMount" . }}
{{- end }}
{{- end -}}

{{/* The trainer's livenessProbe in a group: it fails once another node's pod has been replaced. */}}
{{- define "ckptsync.trainerProbe" -}}
exec:
  command: [sh, -c, "test ! -e /var/lib/ckptsync/fenced"]
periodSeconds: 5
# A busy node must not pass for a fence.
timeoutSeconds: 60
failureThreshold: 2
{{- end -}}

{{- define "ckptsync.podLabels" -}}
ckptsync/run: {{ .Release.Name | quote }}
{{- if .Values.credentials.azure.clientId }}
azure.workload.identity/use: "true"
{{- end }}
{{- end -}}

{{/* The trainer and then the sidecar stop within this one period. */}}
{{- define "ckptsync.gracePeriodSeconds" -}}
{{- add .Values.trainer.stopSeconds (include "ckptsync.ownSeconds" .) -}}
{{- end -}}

{{/* Fields for a Job's spec. Its pods need `restartPolicy: Never`. */}}
{{- define "ckptsync.jobPolicy" -}}
# By default the next pod starts while the last is still uploading, and resumes from the checkpoint before.
podReplacementPolicy: Failed
podFailurePolicy:
  rules:
    - action: Ignore
      onPodConditions:
        - {type: DisruptionTarget, status: "True"}
    # Wrong settings and a damaged run are not mended by trying again.
    - action: FailJob
      onExitCodes: {containerName: ckptsync-resume, operator: In, values: [2, 6]}
    {{- if gt (int .Values.nodes) 1 }}
    # Stopped only to restart with a node that was replaced.
    - action: Ignore
      onExitCodes: {containerName: ckptsync, operator: In, values: [4]}
    {{- end }}
{{- end -}}

{{- define "ckptsync.serviceAccountName" -}}
{{- .Values.serviceAccount.name | default (ternary .Release.Name "default" .Values.serviceAccount.create) -}}
{{- end -}}
