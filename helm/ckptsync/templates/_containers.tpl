{{/* What the Job and injection share. Each adds the run directory, its volume, the destination and the user. */}}

{{- define "ckptsync.containers" -}}
# An ordinary init container: it can fail the pod, and it never runs again beside a live trainer.
- name: ckptsync-resume
  args: [resume]
  {{- include "ckptsync.container" . | nindent 2 }}
- name: ckptsync
  args: [watch]
  restartPolicy: Always
  ports:
    - {name: ckptsync, containerPort: {{ int .Values.metricsPort }}}
  # The trainer waits for this, so it never runs unwatched from the start.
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
  {{- include "ckptsync.container" . | nindent 2 }}
{{- end -}}

{{- define "ckptsync.container" -}}
image: {{ include "ckptsync.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
env:
  - {name: CKPTSYNC_METRICS, value: ":{{ int .Values.metricsPort }}"}
  - {name: CKPTSYNC_DRAIN_TIMEOUT, value: "{{ int .Values.drainSeconds }}"}
  - {name: CKPTSYNC_VERDICT_FILE, value: /dev/termination-log}
  {{- range $name, $value := .Values.options }}
  - name: CKPTSYNC_{{ $name | upper | replace "-" "_" }}
    {{- /* JSON keeps 1000000 from becoming 1e+06, and `$$` keeps the kubelet from expanding `$(...)`. */}}
    {{- $text := ternary $value (toJson $value) (kindIs "string" $value) }}
    value: {{ ternary (join "\n" $value) $text (kindIs "slice" $value) | replace "$" "$$" | quote }}
  {{- end }}
  {{- with .Values.credentials.azure.storageAccount }}
  - {name: AZURE_STORAGE_ACCOUNT, value: {{ quote . }}}
  {{- end }}
  {{- if .Values.credentials.gcp.keySecret }}
  - {name: GOOGLE_APPLICATION_CREDENTIALS, value: /var/run/secrets/ckptsync/key.json}
  {{- end }}
  {{- with .Values.env }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- with .Values.credentials.secret }}
envFrom:
  - secretRef: {name: {{ quote . }}}
{{- end }}
volumeMounts:
  - {name: ckptsync, mountPath: /var/lib/ckptsync}
  {{- if .Values.credentials.gcp.keySecret }}
  - {name: ckptsync-key, mountPath: /var/run/secrets/ckptsync, readOnly: true}
  {{- end }}
  {{- with .Values.volumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
resources: {{ toJson .Values.resources }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end -}}

{{- define "ckptsync.ownVolumes" -}}
- name: ckptsync
  emptyDir: {}
{{- with .Values.credentials.gcp.keySecret }}
- name: ckptsync-key
  secret: {secretName: {{ quote . }}}
{{- end }}
{{- end -}}

{{/* For a run directory that is a mount point, and so has no shared place beside it. */}}
{{- define "ckptsync.stateEnv" -}}
{name: CKPTSYNC_STATE_DIR, value: /var/lib/ckptsync/state}
{{- end -}}

{{- define "ckptsync.groupEnv" -}}
- {name: CKPTSYNC_FENCE_FILE, value: /var/lib/ckptsync/fenced}
# The last pod may be waiting for a machine, or for the Job's back-off of up to ten minutes.
- {name: CKPTSYNC_JOIN_TIMEOUT, value: 30m}
{{- end -}}

{{- define "ckptsync.fenceMount" -}}
{name: ckptsync, mountPath: /var/lib/ckptsync, readOnly: true}
{{- end -}}

{{- define "ckptsync.rank" -}}
fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
{{- end -}}

{{/* The drain, and time to write the verdict after it. */}}
{{- define "ckptsync.ownSeconds" -}}
{{- add .Values.drainSeconds 15 -}}
{{- end -}}

{{/* What the admission policies know of a pod. */}}
{{- define "ckptsync.podVariables" -}}
- name: notes
  expression: object.metadata.annotations
- name: labels
  expression: object.metadata.?labels.orValue({})
- name: trainerIndex
  expression: >-
    object.spec.containers.transformList(index, each,
      each.name == variables.notes[?'ckptsync/container'].orValue(each.name), index)[?0].orValue(0)
- name: trainer
  expression: object.spec.containers[variables.trainerIndex]
- name: env
  expression: variables.trainer.?env.orValue([])
- name: user
  expression: variables.trainer.?securityContext.runAsUser.or(object.spec.?securityContext.runAsUser)
- name: isNotRoot
  expression: >-
    variables.trainer.?securityContext.runAsNonRoot.or(object.spec.?securityContext.runAsNonRoot).orValue(false)
- name: nodes
  expression: >-
    variables.notes[?'ckptsync/nodes']
      .or(variables.env.filter(each, each.name == 'CKPTSYNC_NODES')[?0].value)
      .or(variables.env.filter(each, each.name == 'PET_NNODES')[?0].value)
      .orValue('1')
- name: index
  expression: >-
    variables.notes[?'batch.kubernetes.io/job-completion-index']
      .or(variables.labels[?'apps.kubernetes.io/pod-index'])
      .or(variables.env.filter(each, each.name == 'PET_NODE_RANK')[?0].value)
- name: restartsInPlace
  expression: variables.notes[?'ckptsync/restart-in-place'].orValue('false') == 'true'
{{- end -}}
