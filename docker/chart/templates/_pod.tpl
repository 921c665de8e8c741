{{- define "fedthorn.pod" -}}
metadata:
  labels:
    {{- include "fedthorn.labels" . | nindent 4 }}
    {{- range $name, $value := .Values.podLabels }}
    {{ $name | quote }}: {{ $value | quote }}
    {{- end }}
  {{- $scraped := dict "prometheus.io/scrape" "true" "prometheus.io/port" "9464" }}
  annotations: {{ merge dict .Values.podAnnotations (ternary $scraped dict .Values.metrics) | toJson }}
spec:
  restartPolicy: Never # the Job restarts it, and so can go by the exit status
  automountServiceAccountToken: false
  enableServiceLinks: false
  securityContext: {{ toJson .Values.podSecurityContext }}
  imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
  nodeSelector: {{ toJson .Values.nodeSelector }}
  tolerations: {{ toJson .Values.tolerations }}
  {{- with .Values.runtimeClassName }}
  runtimeClassName: {{ . | quote }}
  {{- end }}
  # In an upgrade the new pod must wait for the old one, which locks the run folder. On another
  # node it waits for the volume.
  affinity:
    podAntiAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        - topologyKey: kubernetes.io/hostname
          labelSelector:
            matchLabels:
              {{- include "fedthorn.selector" . | nindent 14 }}

  {{- if .Values.kitFiles }}
  initContainers:
    # Links, and not copies, so that a change of the Secret still reaches the party.
    - name: link-kit
      {{- include "fedthorn.container" . | nindent 6 }}
      command:
        - sh
        - -ec
        - |
          {{- if not .Values.idle }}
          for file; do
            [ -r "$file" ] || { echo "Error: cannot read $file, which kitFiles names" >&2; exit 2; }
          done
          {{- end }}
          ln -sf /secret/* "$@" /kit
        - link-kit
      args: {{ toJson .Values.kitFiles }}
  {{- end }}

  containers:
    - name: {{ .Values.role }}
      {{- include "fedthorn.container" . | nindent 6 }}
      env:
        - {name: HOME, value: /work} # so that downloaded models last
        - {name: FEDTHORN_STATE, value: /work/state}
        {{- range .Values.env }}
        - {{ toJson . }}
        {{- end }}
      {{- if .Values.idle }}
      command: [sh, -c, "trap 'exit 143' TERM; sleep infinity & wait"]
      {{- else }}
      args: {{ include "fedthorn.arguments" . }}
      # `status` fails for a frozen party, and not for one that is slow or waits for the others.
      {{- $status := list "fedthorn" "status" (include "fedthorn.folder" .) | toJson }}
      startupProbe:
        exec: {command: {{ $status }}}
        timeoutSeconds: 20
        periodSeconds: 5
        failureThreshold: 720 # an hour to load the data and the model
      livenessProbe:
        exec: {command: {{ $status }}}
        timeoutSeconds: 20
        periodSeconds: 60
        failureThreshold: 5
      {{- if eq .Values.role "server" }}
      ports:
        - {name: tls, containerPort: 9092}
        {{- if .Values.metrics }}
        - {name: metrics, containerPort: 9464}
        {{- end }}
      readinessProbe:
        tcpSocket: {port: 9092}
        periodSeconds: 5
      {{- end }}
      {{- end }}

  # Podman, which shares an emptyDir between all pods that name it alike, needs the prefixes. It
  # also ignores fsGroup, so the Secrets are readable by any user of the pod, which has only one.
  volumes:
    - name: work
      persistentVolumeClaim: {claimName: {{ include "fedthorn.claim" . | quote }}}
    - {name: {{ .Release.Name }}-tmp, emptyDir: {}}
    - name: kit
      secret: {secretName: {{ .Values.kit | quote }}, defaultMode: 0444}
    {{- if .Values.kitFiles }}
    - {name: {{ .Release.Name }}-links, emptyDir: {}}
    {{- end }}
    {{- with .Values.key }}
    - name: key
      secret: {secretName: {{ . | quote }}, defaultMode: 0444}
    {{- end }}
    {{- with .Values.dataClaim }}
    - name: data
      # Read-only here too, or fsGroup would change the group of every file on it.
      persistentVolumeClaim: {claimName: {{ . | quote }}, readOnly: true}
    {{- end }}
    {{- range .Values.volumes }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
