{{- define "ckptsync.checkedPods" -}}
matchConstraints:
  resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
matchConditions:
  - name: annotated
    expression: object.metadata.?annotations.orValue({}).exists(key, key.startsWith('ckptsync/'))
variables:
  {{- include "ckptsync.podVariables" . | nindent 2 }}
{{- end -}}

{{- if .Values.injection.enabled }}
{{- $known := list "run-dir" "destination" "container" "secret" "nodes" "restart-in-place" }}
# A pod that asked for ckptsync must not run without it, or with one that cannot work.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: ckptsync-check
  labels:
    {{- include "ckptsync.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  {{- include "ckptsync.checkedPods" . | nindent 2 }}
  validations:
    - expression: >-
        variables.notes.all(key, !key.matches('^ckptsync/') ||
          key.matches('^ckptsync/({{ join "|" $known }}|replaced-restart-policy)$'))
      message: "an annotation under ckptsync/ is misspelt; the names are {{ join ", " $known }}"
    - expression: "['ckptsync/run-dir', 'ckptsync/destination'].all(key, key in variables.notes)"
      message: give both annotations, ckptsync/run-dir and ckptsync/destination
    - expression: >-
        variables.notes[?'ckptsync/run-dir'].optMap(path,
          path.matches('^(/[^/]+)+/?$') && !path.matches('/[.][.]?(/|$)')).orValue(true)
      message: ckptsync/run-dir takes an absolute path below /, with no . or .. in it
    - expression: >-
        variables.notes[?'ckptsync/destination'].optMap(url, url.matches('^((s3|gs|az)://[^/]|file:///.|[$][(])')).orValue(true)
      message: ckptsync/destination takes s3://bucket/prefix, gs://bucket/prefix, az://container/prefix or file:///dir
    - expression: variables.trainer.name == variables.notes[?'ckptsync/container'].orValue(variables.trainer.name)
      message: ckptsync/container names no container of this pod
    - expression: variables.notes[?'ckptsync/restart-in-place'].orValue('true') in ['true', 'false']
      message: ckptsync/restart-in-place takes "true" or "false"
    - expression: variables.user.hasValue() || !variables.isNotRoot
      message: set securityContext.runAsUser to the trainer's uid; ckptsync must run as the same user to read its files
    - expression: variables.nodes.matches('^[1-9][0-9]{0,4}$')
      message: ckptsync/nodes, or else the trainer's PET_NNODES, must be the number of pods that train together, with no range
    - expression: >-
        variables.nodes == '1' || variables.index.hasValue() || variables.env.exists(each, each.name == 'CKPTSYNC_NODE_RANK')
      message: ckptsync/nodes needs a rank for each pod; use an Indexed Job, a StatefulSet or a PyTorchJob, or give the trainer CKPTSYNC_NODE_RANK
    # Pods that each took themselves for the only writer would take the run from one another.
    - expression: >-
        (variables.index.orValue('0') == '0' && variables.labels[?'jobset.sigs.k8s.io/job-index'].orValue('0') == '0') ||
        variables.nodes != '1' ||
        variables.notes[?'ckptsync/destination'].orValue('').contains('$(')
      message: several pods have one destination; set ckptsync/nodes if they train together, or put $(A_VARIABLE) in the destination if each is a run
    # A ReplicaSet replaces a failed pod with no delay, and keeps every one.
    - expression: >-
        variables.restartsInPlace || !object.metadata.?ownerReferences.orValue([]).exists(each, each.kind == 'ReplicaSet')
      message: a Deployment restarts its trainer in place, where it can meet its own torn checkpoint; use a Job, or set ckptsync/restart-in-place to "true"
    - expression: object.spec.?initContainers.orValue([]).exists(each, each.name == 'ckptsync')
      message: ckptsync was not injected; if its chart was installed just now, try again
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: ckptsync-advise
  labels:
    {{- include "ckptsync.labels" . | nindent 4 }}
spec:
  failurePolicy: Ignore
  {{- include "ckptsync.checkedPods" . | nindent 2 }}
  validations:
    - expression: variables.user.hasValue() || variables.isNotRoot
      message: the pod has no runAsUser, so ckptsync runs as root; if the trainer's image has another user, set securityContext.runAsUser to it
    - expression: "!('ckptsync/replaced-restart-policy' in variables.notes)"
      message: restartPolicy is now Never, as a trainer restarted in place can meet its own torn checkpoint; use a Job to get retries, or set ckptsync/restart-in-place to "true"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: ckptsync-misplaced
  labels:
    {{- include "ckptsync.labels" . | nindent 4 }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - {apiGroups: [batch, apps], apiVersions: [v1], operations: [CREATE], resources: [jobs, statefulsets, deployments]}
  validations:
    - expression: >-
        !object.metadata.?annotations[?'ckptsync/destination'].hasValue() ||
        object.spec.template.?metadata.annotations[?'ckptsync/destination'].hasValue()
      message: ckptsync's annotations do nothing here; move them to spec.template.metadata.annotations
{{- range $policy, $action := dict "ckptsync-check" "Deny" "ckptsync-advise" "Warn" "ckptsync-misplaced" "Deny" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $policy }}
  labels:
    {{- include "ckptsync.labels" $ | nindent 4 }}
spec:
  policyName: {{ $policy }}
  validationActions: [{{ $action }}]
  matchResources:
    namespaceSelector: {{ toJson $.Values.injection.namespaceSelector }}
{{- end }}
{{- end }}
