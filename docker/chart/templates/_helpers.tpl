{{- define "fedthorn.selector" -}}
app.kubernetes.io/name: fedthorn
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "fedthorn.labels" -}}
{{ include "fedthorn.selector" . }}
app.kubernetes.io/component: {{ .Values.role }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* A Job's pod cannot be changed, so an upgrade that changes the pod replaces the Job. */}}
{{- define "fedthorn.job" -}}
{{ .Release.Name }}-{{ include "fedthorn.pod" . | fromYaml | toJson | sha256sum | trunc 8 }}
{{- end }}

{{- define "fedthorn.folder" -}}
/work/runs/{{ toJson .Values.run | trimAll "\"" }}
{{- end }}

{{- define "fedthorn.claim" -}}
{{ .Values.storage.existingClaim | default (printf "%s-work" .Release.Name) }}
{{- end }}

{{/* What the schema could refuse only without saying why. */}}
{{- define "fedthorn.check" -}}
{{- if and (eq .Values.role "helper") (not .Values.key) }}
  {{- fail "the helper needs its own key: put it in a Secret with --from-file=key=FILE, and set key to that Secret's name" }}
{{- end }}
{{- if and (eq .Values.role "server") .Values.key }}
  {{- fail "the server's key is in its kit, so leave key empty" }}
{{- end }}
{{- if and (ne .Values.role "server") .Values.metrics }}
  {{- fail "only the server has metrics" }}
{{- end }}
{{- $refused := dict
  "--out" "set run, which names a folder on the volume"
  "--state" "the privacy count is in /work/state, where it lasts"
  "--listen" "set listen and service.port"
  "--metrics" "set metrics=true"
  "--raise-epsilon" "it would loosen the limit at every restart, so run it once in an idle pod"
}}
{{- range .Values.args }}
  {{- $option := toString . | splitList "=" | first }}
  {{- with get $refused $option }}
    {{- fail (printf "args may not hold %s: %s" $option .) }}
  {{- end }}
{{- end }}
{{- end }}

{{/* The arguments of `fedthorn`, as JSON. */}}
{{- define "fedthorn.arguments" -}}
{{- $host := eq .Values.listen "::" | ternary "[::]" .Values.listen }}
{{- $byRole := dict
  "server" (list "server" "/kit" "--resume" "--listen" (printf "%s:9092" $host))
  "site" (list "client" "/kit")
  "helper" (list "helper" "/kit")
}}
{{- $words := concat (get $byRole .Values.role) (list "--out" (include "fedthorn.folder" .)) }}
{{- if .Values.key }}
  {{- $words = concat $words (list "--key" "/key/key") }}
{{- end }}
{{- if .Values.metrics }}
  {{- $words = concat $words (list "--metrics" (printf "%s:9464" $host)) }}
{{- end }}
{{- concat $words (toStrings .Values.args) | toJson }}
{{- end }}

{{/* What each container has. */}}
{{- define "fedthorn.container" -}}
image: {{ .Values.image | quote }}
imagePullPolicy: {{ .Values.imagePullPolicy }}
resources: {{ toJson .Values.resources }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
volumeMounts:
  - {name: work, mountPath: /work}
  - {name: {{ .Release.Name }}-tmp, mountPath: /tmp}
  {{- if .Values.kitFiles }}
  - {name: kit, mountPath: /secret, readOnly: true}
  - {name: {{ .Release.Name }}-links, mountPath: /kit}
  {{- else }}
  - {name: kit, mountPath: /kit, readOnly: true}
  {{- end }}
  {{- if .Values.key }}
  - {name: key, mountPath: /key, readOnly: true}
  {{- end }}
  {{- if .Values.dataClaim }}
  - {name: data, mountPath: /data, readOnly: true}
  {{- end }}
  {{- range .Values.volumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- end }}
