{{- $credentials := .Values.credentials }}
{{- $annotations := deepCopy .Values.serviceAccount.annotations }}
{{- range $key, $value := dict
  "eks.amazonaws.com/role-arn" $credentials.aws.roleArn
  "iam.gke.io/gcp-service-account" $credentials.gcp.serviceAccount
  "azure.workload.identity/client-id" $credentials.azure.clientId
  "azure.workload.identity/tenant-id" $credentials.azure.tenantId }}
{{- if $value }}{{ $_ := set $annotations $key $value }}{{ end }}
{{- end }}
{{- if and .Values.serviceAccount.create .Values.destination }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "ckptsync.serviceAccountName" . | quote }}
  labels:
    {{- include "ckptsync.labels" . | nindent 4 }}
  {{- with $annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
# Nothing here talks to the API server. Each cloud's identity brings a token of its own.
automountServiceAccountToken: false
{{- else if or $credentials.aws.roleArn $credentials.gcp.serviceAccount }}
{{- fail "credentials.aws.roleArn and credentials.gcp.serviceAccount annotate the ServiceAccount that the chart creates for a run; annotate your own instead" }}
{{- end }}
