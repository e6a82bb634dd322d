{{- define "ckptsync.image" -}}
{{- $tag := .Values.image.tag | default .Chart.AppVersion | toString -}}
{{- .Values.image.repository }}{{ ternary "@" ":" (hasPrefix "sha256:" $tag) }}{{ $tag -}}
{{- end -}}

{{- define "ckptsync.labels" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ quote .Release.Name }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "ckptsync.checkRun" -}}
{{- if not .Values.destination -}}
  {{- fail "give the run a destination, such as --set destination=s3://bucket/runs/one; for injection or monitoring alone, --set job.enabled=false" -}}
{{- end -}}
{{- if not (hasPrefix (printf "%s/" (clean .Values.volume.mountPath)) (printf "%s/" (clean .Values.runDir))) -}}
  {{- fail (printf "runDir %s is not on the volume at %s, so ckptsync could not see it; set volume.mountPath too" .Values.runDir .Values.volume.mountPath) -}}
{{- end -}}
{{- range .Values.trainer.volumeMounts -}}
  {{- $mount := printf "%s/" (clean .mountPath) -}}
  {{- $run := printf "%s/" (clean $.Values.runDir) -}}
  {{- $hides := and (hasPrefix $mount $run) (hasPrefix (printf "%s/" (clean $.Values.volume.mountPath)) $mount) -}}
  {{- if and (or $hides (hasPrefix $run $mount)) (not (has . $.Values.volumeMounts)) -}}
    {{- fail (printf "the trainer's mount at %s holds part of runDir, which ckptsync could not see; give it as volume.source, or repeat it in volumeMounts" .mountPath) -}}
  {{- end -}}
{{- end -}}
{{- if and (not (hasKey (.Values.pod.securityContext | default dict) "runAsUser")) (not (hasKey .Values.trainer.securityContext "runAsUser")) .Values.job.enabled (not (.Capabilities.APIVersions.Has "security.openshift.io/v1")) -}}
  {{- fail "set pod.securityContext.runAsUser to the trainer's uid: ckptsync must run as the same user to read its files" -}}
{{- end -}}
{{- end -}}

{{/* Takes where the fields were given, the fields, and the names that the chart sets itself. */}}
{{- define "ckptsync.refuseOwnFields" -}}
{{- range splitList " " (last .) -}}
  {{- if hasKey (index $ 1) . -}}
    {{- fail (printf "%s.%s cannot be set: the chart makes it from its other values (see values.yaml)" (first $) .) -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* Server-side apply refuses a list that has a name twice. */}}
{{- define "ckptsync.lastOfEachName" -}}
{{- $kept := list -}}
{{- $seen := dict -}}
{{- range reverse . -}}
  {{- if not (hasKey $seen .name) }}{{ $kept = prepend $kept . }}{{ end -}}
  {{- $_ := set $seen .name true -}}
{{- end -}}
{{- toYaml $kept -}}
{{- end -}}

{{/* A value as a CEL literal. CEL wants the items of a list or map to be of one type, hence `dyn`. */}}
{{- define "ckptsync.cel" -}}
{{- $items := list -}}
{{- if kindIs "map" . -}}
  {{- range $key, $value := . -}}
    {{- $items = append $items (printf "%s: %s" (toJson $key) (include "ckptsync.cel" $value)) -}}
  {{- end -}}
  dyn({ {{- join ", " $items -}} })
{{- else if kindIs "slice" . -}}
  {{- range . }}{{ $items = append $items (include "ckptsync.cel" .) }}{{ end -}}
  dyn([{{ join ", " $items }}])
{{- else -}}
  dyn({{ toJson . }})
{{- end -}}
{{- end -}}
