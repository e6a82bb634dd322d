{{- if and .Values.job.enabled (gt (int .Values.nodes) 1) }}
# Gives each node a name, for the trainer's rendezvous. ckptsync's nodes talk only to the bucket.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name | quote }}
  labels:
    {{- include "ckptsync.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: {{ .Release.Name | quote }}
{{- end }}
