{{- if .Values.injection.enabled }}
{{- $version := ternary "v1" "v1beta1" (.Capabilities.APIVersions.Has "admissionregistration.k8s.io/v1/MutatingAdmissionPolicy") }}
{{- $containers := include "ckptsync.containers" . | fromYamlArray }}
{{- $shared := first $containers }}
apiVersion: admissionregistration.k8s.io/{{ $version }}
kind: MutatingAdmissionPolicy
metadata:
  name: ckptsync-inject
  labels:
    {{- include "ckptsync.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  reinvocationPolicy: Never
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  # A pod whose annotations are wrong is passed over here, and ckptsync-check tells its owner why.
  matchConditions:
    - name: annotated
      expression: >-
        has(object.metadata.annotations) &&
        'ckptsync/destination' in object.metadata.annotations &&
        object.metadata.annotations[?'ckptsync/run-dir'].orValue('').matches('^/[^/]')
    - name: has-none-yet
      expression: "!object.spec.?initContainers.orValue([]).exists(each, each.name == 'ckptsync')"
    - name: has-the-trainer
      expression: >-
        object.spec.containers.exists(each,
          each.name == object.metadata.?annotations[?'ckptsync/container'].orValue(each.name))
  variables:
    {{- include "ckptsync.podVariables" . | nindent 4 }}
    - name: trainerPath
      expression: "'/spec/containers/' + string(variables.trainerIndex)"
    # Most images run as root. Where root is ruled out, any other uid lets the pod reach ckptsync-check's refusal.
    - name: uid
      expression: "variables.user.orValue(variables.isNotRoot ? 65532 : 0)"
    - name: runDir
      expression: variables.notes['ckptsync/run-dir'].find('^.*[^/]')
    - name: mounts
      expression: variables.trainer.?volumeMounts.orValue([])
    - name: mountPoints
      expression: variables.mounts.map(each, each.mountPath.find('^.*[^/]'))
    - name: isOnVolume
      expression: variables.mountPoints.exists(point, (variables.runDir + '/').startsWith(point + '/'))
    - name: isMountPoint
      expression: "!variables.isOnVolume || variables.runDir in variables.mountPoints"
    - name: restartPolicy
      expression: "variables.restartsInPlace ? object.spec.restartPolicy : 'Never'"
    - name: hasFence
      expression: variables.nodes != '1' && variables.restartPolicy == 'Never' && !has(variables.trainer.livenessProbe)
    - name: runMount
      expression: "variables.isOnVolume ? [] : [dyn({'name': 'ckptsync-run', 'mountPath': string(variables.runDir)})]"

    # The trainer's variables and mounts carry its credentials and its settings. These few describe its image.
    - name: inheritedEnv
      expression: >-
        variables.env.transformList(index, each,
          !each.name.matches('^(PATH|HOME|TMPDIR|PYTHON.*|LD_.*|CKPTSYNC_(DEST|METRICS|VERDICT_FILE))$'), index)
    - name: inheritedMounts
      expression: >-
        variables.mountPoints.transformList(index, point,
          !(point in {{ $points := list "/opt" "/usr" "/usr/local" }}{{ range $shared.volumeMounts }}{{ $points = append $points .mountPath }}{{ end }}{{ toJson $points }})
            || (variables.runDir + '/').startsWith(point + '/'),
          index)
    - name: releaseEnv
      expression: >-
        {{ include "ckptsync.cel" (include "ckptsync.lastOfEachName" $shared.env | fromYamlArray) }}
    - name: podEnv
      expression: >-
        (variables.isMountPoint ? [{{ include "ckptsync.cel" (include "ckptsync.stateEnv" . | fromYaml) }}] : [])
          + [dyn({'name': 'CKPTSYNC_NODES', 'value': string(variables.nodes)})]
          + (variables.nodes == '1' ? [] : [
              dyn({'name': 'CKPTSYNC_NODE_RANK', 'value': string(variables.index.orValue(''))}),
              {{ range include "ckptsync.groupEnv" . | fromYamlArray }}{{ include "ckptsync.cel" . }}, {{ end }}
              ])
          + [dyn({'name': 'CKPTSYNC_DEST', 'value': string(variables.notes['ckptsync/destination'])})]
    # The trainer's variables beat the release's, which beat the defaults for this pod.
    - name: ownEnv
      expression: >-
        (variables.releaseEnv + variables.podEnv.filter(own, !variables.releaseEnv.exists(each, each.name == own.name)))
          .filter(own, !variables.inheritedEnv.exists(index, variables.env[index].name == own.name))
    - name: ownVolumes
      expression: >-
        ({{ include "ckptsync.cel" (concat (include "ckptsync.ownVolumes" . | fromYamlArray) .Values.pod.volumes) }}
          + (variables.isOnVolume ? [] : [{{ include "ckptsync.cel" (dict "name" "ckptsync-run" "emptyDir" dict) }}])
        ).filter(own, !object.spec.?volumes.orValue([]).exists(each, each.name == own.name))
    - name: runName
      expression: >-
        variables.labels[?'ckptsync/run']
          .or(variables.labels[?'jobset.sigs.k8s.io/jobset-name'])
          .or(object.metadata.?ownerReferences[?0].name)
          .or(object.metadata.?name)
          .or(object.metadata.?generateName)
          .orValue('')
          .find('^[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?')
  mutations:
    # JSONPatch, because an apply configuration cannot set `args`. Its `copy` carries what CEL cannot put in a map.
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          (has(object.spec.initContainers) ? [] : [JSONPatch{op: 'add', path: '/spec/initContainers', value: []}])
          + (has(object.spec.volumes) ? [] : [JSONPatch{op: 'add', path: '/spec/volumes', value: []}])
          + (has(object.metadata.labels) ? [] : [JSONPatch{op: 'add', path: '/metadata/labels', value: {}}])
          + variables.ownVolumes.map(own, JSONPatch{op: 'add', path: '/spec/volumes/-', value: own})
          {{- range $offset, $container := $containers }}
          {{- $at := printf "'/spec/initContainers/' + string(size(object.spec.?initContainers.orValue([])) + %d)" $offset }}
          + [
            JSONPatch{op: 'add', path: {{ $at }}, value: {{ include "ckptsync.cel" (merge (dict "env" list "envFrom" list) (omit $container "env")) }}},
            JSONPatch{op: 'add', path: {{ $at }} + '/args/-', value: variables.runDir.replace('$', '$$')},
            JSONPatch{op: 'add', path: {{ $at }} + '/securityContext/runAsUser', value: variables.uid}]
          + (variables.trainer.?securityContext.runAsGroup.hasValue()
            ? [JSONPatch{op: 'add', path: {{ $at }} + '/securityContext/runAsGroup', value: variables.trainer.securityContext.runAsGroup}]
            : [])
          + [JSONPatch{op: 'add', path: {{ $at }} + '/securityContext/runAsNonRoot', value: variables.uid != 0}]
          + variables.inheritedEnv.map(index,
            JSONPatch{op: 'copy', from: variables.trainerPath + '/env/' + string(index), path: {{ $at }} + '/env/-'})
          + variables.ownEnv.map(own, JSONPatch{op: 'add', path: {{ $at }} + '/env/-', value: own})
          + variables.trainer.?envFrom.orValue([]).transformList(index, each,
            JSONPatch{op: 'copy', from: variables.trainerPath + '/envFrom/' + string(index), path: {{ $at }} + '/envFrom/-'})
          + ('ckptsync/secret' in variables.notes
            ? [JSONPatch{op: 'add', path: {{ $at }} + '/envFrom/-', value: {'secretRef': {'name': variables.notes['ckptsync/secret']}}}]
            : [])
          + variables.inheritedMounts.map(index,
            JSONPatch{op: 'copy', from: variables.trainerPath + '/volumeMounts/' + string(index), path: {{ $at }} + '/volumeMounts/-'})
          + variables.inheritedMounts.transformList(place, index,
            variables.mounts[index].?mountPropagation.orValue('') == 'Bidirectional',
            JSONPatch{op: 'add', path: {{ $at }} + '/volumeMounts/' + string(place + {{ len $container.volumeMounts }}) + '/mountPropagation', value: 'HostToContainer'})
          + variables.runMount.map(own, JSONPatch{op: 'add', path: {{ $at }} + '/volumeMounts/-', value: own})
          {{- end }}
          + (has(variables.trainer.volumeMounts) ? [] : [JSONPatch{op: 'add', path: variables.trainerPath + '/volumeMounts', value: []}])
          + variables.runMount.map(own, JSONPatch{op: 'add', path: variables.trainerPath + '/volumeMounts/-', value: own})
          + (variables.hasFence
            ? [JSONPatch{op: 'add', path: variables.trainerPath + '/volumeMounts/-', value: {{ include "ckptsync.cel" (include "ckptsync.fenceMount" . | fromYaml) }}},
              JSONPatch{op: 'add', path: variables.trainerPath + '/livenessProbe', value: {{ include "ckptsync.cel" (include "ckptsync.trainerProbe" . | fromYaml) }}}]
            : [])
          + (variables.restartPolicy == object.spec.restartPolicy ? [] : [
            JSONPatch{op: 'add', path: '/metadata/annotations/ckptsync~1replaced-restart-policy', value: object.spec.restartPolicy},
            JSONPatch{op: 'add', path: '/spec/restartPolicy', value: variables.restartPolicy}])
          + [
            JSONPatch{op: 'add', path: '/metadata/labels/ckptsync~1run', value: variables.runName},
            JSONPatch{op: 'add', path: '/spec/terminationGracePeriodSeconds',
              value: object.spec.?terminationGracePeriodSeconds.orValue(30) + {{ include "ckptsync.ownSeconds" . }}}]
---
apiVersion: admissionregistration.k8s.io/{{ $version }}
kind: MutatingAdmissionPolicy
metadata:
  name: ckptsync-no-overlap
  labels:
    {{- include "ckptsync.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  reinvocationPolicy: Never
  matchConstraints:
    resourceRules:
      - {apiGroups: [batch], apiVersions: [v1], operations: [CREATE], resources: [jobs]}
  matchConditions:
    - name: annotated
      expression: object.spec.template.?metadata.annotations[?'ckptsync/destination'].hasValue()
  mutations:
    # By default the next pod starts while the last is still uploading, and resumes from the checkpoint before.
    - patchType: JSONPatch
      jsonPatch:
        expression: "[JSONPatch{op: 'add', path: '/spec/podReplacementPolicy', value: 'Failed'}]"
{{- range list "ckptsync-inject" "ckptsync-no-overlap" }}
---
apiVersion: admissionregistration.k8s.io/{{ $version }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: {{ . }}
  labels:
    {{- include "ckptsync.labels" $ | nindent 4 }}
spec:
  policyName: {{ . }}
  matchResources:
    namespaceSelector: {{ toJson $.Values.injection.namespaceSelector }}
{{- end }}
{{- end }}
